#include "coder.h"

#include <atomic>
#include <bit>
#include <numeric>

#include "../isa.h"
#include "../linear.h"
#include "../threads.h"

namespace compress {
namespace {

constexpr int64_t kLargestChunk = 1 << 24;

// Each lane costs four bytes, which a short stream can't spare.
int lanes_for(int64_t symbols) { return symbols >= 1 << 14 ? kAnsLanes : 1; }

uint8_t* bytes_of(const Temporary& floats) { return reinterpret_cast<uint8_t*>(floats.data); }

template <class Word>
void split_words(const uint8_t* data, int64_t count, int turn, uint8_t* __restrict symbols) {
  for (size_t plane = 0; plane < sizeof(Word); ++plane)
    for (int64_t i = 0; i < count; ++i)
      symbols[plane * count + i] =
          std::rotl(load<Word>(data + i * sizeof(Word)), turn) >> 8 * plane;
}

}  // namespace

void Fields::check() const {
  require(rows > 0 && columns > 0 && rows < int64_t(1) << 36 && columns <= kLargestChunk &&
              ((bits >= 1 && bits <= 8) || bits == 16 || bits == 32),
          "its shape is impossible");
}

void Fields::split(const uint8_t* data, int64_t count, uint8_t* symbols) const {
  if (bits == 32) return split_words<uint32_t>(data, count * columns, rotated, symbols);
  if (bits == 16) return split_words<uint16_t>(data, count * columns, rotated, symbols);
  for (int64_t row = 0; row < count; ++row)
    for (int64_t column = 0, held = 0, pending = 0; column < columns; ++column) {
      if (held < bits) pending |= *data++ << held, held += 8;
      *symbols++ = pending & ((1 << bits) - 1);
      pending >>= bits, held -= bits;
    }
}

void Fields::join(const uint8_t* const* planes, int64_t count, uint8_t* data) const {
  const int64_t all = count * columns;
  if (bits > 8) return current_isa().join_planes(planes, bits, rotated, all, data);
  if (bits == 8) return void(std::copy_n(planes[0], all, data));
  with_constant<1, 7>(bits, [&, width = columns]<int Bits>(Constant<Bits>) {
    for (const uint8_t* row = planes[0]; row < planes[0] + all; row += width)
      for (int64_t first = 0; first < width; first += 8) {
        const int fields = smaller(8, width - first), size = divide_up(fields * Bits, 8);
        uint64_t packed = 0;
        const auto add = [&](int i) {
          packed |= uint64_t(row[first + i] % (1 << Bits)) << i * Bits;
        };
        if (fields == 8) {
          for (int i = 0; i < 8; ++i) add(i);
          memcpy(data, &packed, Bits);
        } else {
          for (int i = 0; i < fields; ++i) add(i);
          memcpy(data, &packed, size);
        }
        data += size;
      }
  });
}

void Contexts::check(const Fields& fields) const {
  require(count >= 0 && count <= 64, "it has too many tables");
  require(count <= 1 || (int64_t(row_levels.size()) == fields.rows &&
                         int64_t(column_levels.size()) == fields.columns),
          "its levels do not fit its shape");
}

void Contexts::fill(int64_t first_row, int64_t rows, int64_t columns, uint8_t* out) const {
  if (count <= 1) return void(std::fill_n(out, rows * columns, 0));
  for (int64_t row = first_row; row < first_row + rows; ++row, out += columns)
    current_isa().fill_contexts(row_levels[row], column_levels.data(), count - 1, columns, out);
}

void Contexts::tally(const uint8_t* symbols, int64_t rows, int64_t columns, int64_t* counts) const {
  std::vector<uint8_t> contexts(columns);
  for (int64_t row = 0; row < rows; ++row) {
    fill(row, 1, columns, contexts.data());
    for (const uint8_t context : contexts) ++counts[256 * context + *symbols++];
  }
}

PlaneCoder::PlaneCoder(const Fields& fields, Contexts contexts, std::vector<uint16_t> frequencies)
    : fields(fields), contexts_(std::move(contexts)), frequencies_(std::move(frequencies)) {
  fields.check();
  contexts_.check(fields);
  require(int(frequencies_.size()) == 256 * contexts_.count, "a table is cut short");
  starts_.reserve(frequencies_.size());
  slots_.resize(contexts_.count * kAnsSlots);
  for (int context = 0; context < contexts_.count; ++context) {
    const uint16_t* own = frequencies_.data() + 256 * context;
    require(std::accumulate(own, own + 256, 0) == kAnsSlots, "a table does not add up");
    for (uint32_t symbol = 0, start = 0; symbol < 256; start += own[symbol++]) {
      starts_.push_back(start);
      uint32_t* slot = slots_.data() + context * kAnsSlots + start;
      for (uint32_t place = 0, frequency = own[symbol]; place < frequency; ++place)
        slot[place] = symbol | (frequency - 1) << kFrequencyShift | place << kPlaceShift;
    }
  }
}

std::vector<uint8_t> PlaneCoder::encode(const uint8_t* symbols, int64_t first_row,
                                        int64_t rows) const {
  const int64_t count = rows * fields.columns, lanes = lanes_for(count);
  if (!contexts_.count) return {symbols, symbols + count};
  std::vector<uint8_t> contexts(count), stream(2 * count + 4 * lanes);
  contexts_.fill(first_row, rows, fields.columns, contexts.data());
  std::vector<uint32_t> states(lanes, kAnsLow);
  uint8_t* start = stream.data() + stream.size();
  for (int64_t i = count - 1; i >= 0; --i) {
    const int entry = 256 * contexts[i] + symbols[i];
    const uint32_t frequency = frequencies_[entry];
    require(frequency, "a symbol has no frequency");
    uint32_t& state = states[i & (lanes - 1)];
    const bool full = state >> (32 - kAnsBits) >= frequency;
    store(start - 2, uint16_t(state));
    start -= 2 * full, state >>= 16 * full;
    state = (state / frequency << kAnsBits) + state % frequency + starts_[entry];
  }
  memcpy(start -= 4 * lanes, states.data(), 4 * lanes);
  return {start, stream.data() + stream.size()};
}

const uint8_t* PlaneCoder::decode(ByteSpan stream, int64_t first_row, int64_t rows,
                                  uint8_t* room) const {
  const int64_t count = rows * fields.columns, lanes = lanes_for(count);
  if (!contexts_.count) return int64_t(stream.size()) == count ? stream.data() : nullptr;
  if (int64_t(stream.size()) < 4 * lanes) return nullptr;
  AnsReader reader{{}, stream.data() + 4 * lanes, stream.data() + stream.size()};
  memcpy(reader.states, stream.data(), 4 * lanes);
  // Each symbol takes the place of its context.
  contexts_.fill(first_row, rows, fields.columns, room);
  int64_t i = lanes > 1 ? current_isa().decode_rounds(reader, slots_.data(), room, count, room) : 0;
  for (; i < count; ++i) {
    uint32_t& state = reader.states[i & (lanes - 1)];
    const uint32_t slot = slots_[room[i] * kAnsSlots + state % kAnsSlots];
    room[i] = slot;
    state =
        ((slot >> kFrequencyShift) % kAnsSlots + 1) * (state >> kAnsBits) + (slot >> kPlaceShift);
    if (state >= kAnsLow) continue;
    if (reader.end - reader.next < 2) return nullptr;
    state = state << 16 | load<uint16_t>(reader.next);
    reader.next += 2;
  }
  const bool ended = std::count(reader.states, reader.states + lanes, kAnsLow) == lanes;
  return ended && reader.next == reader.end ? room : nullptr;
}

uint64_t checksum(ByteSpan bytes) {
  uint64_t sum = 0, sum_of_sums = 0, last = 0;
  size_t at = 0;
  for (; at + 8 <= bytes.size(); at += 8) sum_of_sums += sum += load<uint64_t>(&bytes[at]);
  if (at < bytes.size()) memcpy(&last, &bytes[at], bytes.size() - at), sum_of_sums += sum += last;
  return sum + 2 * sum_of_sums;
}

void decode_fields(const std::vector<const PlaneCoder*>& coders, int64_t chunk_rows,
                   ByteSpan streams, std::span<const uint32_t> sizes,
                   std::span<const uint64_t> checksums, std::span<uint8_t> out, int threads) {
  require(!coders.empty() && !std::count(coders.begin(), coders.end(), nullptr), "it has no plane");
  const Fields fields = coders[0]->fields;
  const int64_t planes = fields.planes();
  for (const PlaneCoder* coder : coders)
    require(coder->fields.rows == fields.rows && coder->fields.columns == fields.columns,
            "its planes differ");
  require(chunk_rows > 0 && chunk_rows <= kLargestChunk / fields.columns,
          "its chunks are too large");
  const int64_t chunks = divide_up(fields.rows, chunk_rows);
  require(int64_t(coders.size()) == planes && int64_t(sizes.size()) == chunks * planes &&
              int64_t(checksums.size()) == chunks &&
              uint64_t(fields.rows) * fields.row_bytes() == out.size(),
          "its sizes disagree");
  std::vector<size_t> starts = {0};
  for (const uint32_t size : sizes) starts.push_back(starts.back() + size);
  require(starts.back() == streams.size(), "it is cut short, or too long");

  std::atomic<bool> whole{true};
  parallel_for(chunks, threads, [&](int64_t chunk) {
    const int64_t first = chunk * chunk_rows, rows = smaller(chunk_rows, fields.rows - first);
    const size_t start = starts[chunk * planes], end = starts[(chunk + 1) * planes];
    if (checksum(streams.subspan(start, end - start)) != checksums[chunk])
      return void(whole = false);
    const Temporary room(divide_up(planes * rows * fields.columns, 4));
    const uint8_t* symbols[4];
    for (int64_t plane = 0, at = chunk * planes; plane < planes; ++plane, ++at) {
      symbols[plane] = coders[plane]->decode(streams.subspan(starts[at], sizes[at]), first, rows,
                                             bytes_of(room) + plane * rows * fields.columns);
      if (!symbols[plane]) return void(whole = false);
    }
    fields.join(symbols, rows, out.data() + first * fields.row_bytes());
  });
  require(whole, "a chunk's checksum has changed, or it does not decode");
}

}  // namespace compress
