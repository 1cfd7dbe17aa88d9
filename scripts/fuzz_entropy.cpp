// Fuzzes the entropy decoder, below its checksums. Run it with scripts/fuzz_entropy.sh.
//
// An input is first coded and must come back. Then it supplies damage to the streams, their sizes
// and the tables, and the decoder may only succeed or throw.
#include <fuzzer/FuzzedDataProvider.h>

#include <numeric>
#include <stdexcept>

#include "entropy/coder.h"
#include "isa.h"

using namespace compress;

// With true checksums, and on a copy that the sanitizer knows the end of.
void decode(const PlaneCoder& coder, int64_t chunk_rows, std::vector<uint8_t> streams,
            const std::vector<uint32_t>& sizes, std::vector<uint8_t>& out) {
  const int planes = coder.fields.planes();
  std::vector<uint64_t> checksums;
  ByteSpan rest = streams;
  for (size_t at = 0; at < sizes.size(); at += planes) {
    const size_t size = std::accumulate(&sizes[at], &sizes[at] + planes, size_t(0));
    checksums.push_back(checksum(rest.first(std::min(size, rest.size()))));
    rest = rest.subspan(std::min(size, rest.size()));
  }
  decode_fields(std::vector(planes, &coder), chunk_rows, streams, sizes, checksums, out, 1);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  const Isa* const* isas = supported_isas();
  use_isa(isas[input.ConsumeBool() && isas[1] ? 1 : 0]->name);
  const Fields fields{input.ConsumeIntegralInRange(1, 160), input.ConsumeIntegralInRange(1, 40) * 8,
                      input.PickValueInArray({1, 2, 3, 4, 5, 6, 7, 8, 16, 32}),
                      input.ConsumeBool()};
  const int64_t chunk_rows = input.ConsumeIntegralInRange<int64_t>(1, 2 * fields.rows);

  Contexts contexts{input.ConsumeIntegralInRange(0, 3), {}, {}};
  for (int64_t i = 0; i < fields.rows + fields.columns; ++i)
    (i < fields.rows ? contexts.row_levels : contexts.column_levels).push_back(i * size);
  std::vector<uint16_t> frequencies(256 * contexts.count, 1);
  for (int context = 0; context < contexts.count; ++context)
    frequencies[256 * context + input.ConsumeIntegral<uint8_t>()] += kAnsSlots - 256;

  std::vector<uint8_t> original(fields.rows * fields.row_bytes()), streams;
  for (size_t i = 0; size && i < original.size(); ++i) original[i] = data[i % size];
  std::vector<uint32_t> sizes;
  const PlaneCoder coder(fields, contexts, frequencies);
  for (int64_t first = 0; first < fields.rows; first += chunk_rows) {
    const int64_t rows = std::min(chunk_rows, fields.rows - first), count = rows * fields.columns;
    std::vector<uint8_t> symbols(fields.planes() * count);
    fields.split(original.data() + first * fields.row_bytes(), rows, symbols.data());
    for (int plane = 0; plane < fields.planes(); ++plane) {
      const std::vector<uint8_t> stream = coder.encode(symbols.data() + plane * count, first, rows);
      streams.insert(streams.end(), stream.begin(), stream.end());
      sizes.push_back(stream.size());
    }
  }
  std::vector<uint8_t> out(original.size());
  decode(coder, chunk_rows, streams, sizes, out);
  if (out != original) __builtin_trap();

  for (int harms = 0; harms < 8 && input.remaining_bytes(); ++harms) {
    const size_t at = input.ConsumeIntegral<uint32_t>();
    const uint8_t value = input.ConsumeIntegral<uint8_t>();
    const int kind = input.ConsumeIntegralInRange(0, 3);
    if (kind == 0 && !streams.empty()) streams[at % streams.size()] = value;
    if (kind == 1) sizes[at % sizes.size()] -= value, sizes[at / 256 % sizes.size()] += value;
    if (kind == 2 && value <= streams.size())
      sizes.back() -= value, streams.resize(streams.size() - value);
    if (kind == 3 && contexts.count)
      std::swap(frequencies[at % frequencies.size()], frequencies[value]);
  }
  try {
    decode(PlaneCoder(fields, contexts, frequencies), chunk_rows, streams, sizes, out);
  } catch (const std::invalid_argument&) {
  }
  return 0;
}
