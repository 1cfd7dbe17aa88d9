// The entropy coder, for Python.
#include "../arrays.h"
#include "../linear.h"
#include "coder.h"

namespace compress {
namespace {

template <class Value>
std::vector<Value> copy_of(const Array<const Value, 1>& values) {
  return {values.data(), values.data() + values.size()};
}

void split(const Fields& fields, Array<const uint8_t, 2> data, Array<uint8_t, 3> symbols) {
  fields.check();
  require(has_shape(data, fields.rows, fields.row_bytes()) &&
              has_shape(symbols, fields.planes(), fields.rows, fields.columns),
          "the planes have the wrong shape");
  nb::gil_scoped_release unlocked;
  fields.split(data.data(), fields.rows, symbols.data());
}

void tally(const Contexts& contexts, Array<const uint8_t, 2> symbols, Array<int64_t, 2> counts) {
  const Fields fields{int64_t(symbols.shape(0)), int64_t(symbols.shape(1)), 8, false};
  contexts.check(fields);
  require(contexts.count && has_shape(counts, contexts.count, 256),
          "the counts have the wrong shape");
  nb::gil_scoped_release unlocked;
  contexts.tally(symbols.data(), fields.rows, fields.columns, counts.data());
}

nb::bytes encode(const PlaneCoder& coder, Array<const uint8_t, 2> symbols, int64_t first_row) {
  const int64_t rows = symbols.shape(0);
  require(first_row >= 0 && first_row <= coder.fields.rows - rows &&
              has_shape(symbols, rows, coder.fields.columns),
          "the symbols have the wrong shape");
  std::vector<uint8_t> stream;
  {
    nb::gil_scoped_release unlocked;
    stream = coder.encode(symbols.data(), first_row, rows);
  }
  return nb::bytes(stream.data(), stream.size());
}

void decode(std::vector<const PlaneCoder*> coders, int64_t chunk_rows,
            Array<const uint8_t, 1> streams, Array<const uint32_t, 1> sizes,
            Array<const uint64_t, 1> checksums, Array<uint8_t, 1> out, int threads) {
  require(threads > 0, "there must be a thread");
  nb::gil_scoped_release unlocked;
  decode_fields(coders, chunk_rows, {streams.data(), streams.size()}, copy_of(sizes),
                copy_of(checksums), {out.data(), out.size()}, threads);
}

}  // namespace

void bind_entropy(nb::module_& module) {
  using nb::arg;
  using Levels = Array<const int8_t, 1>;
  nb::class_<Fields>(module, "Fields")
      .def(nb::init<int64_t, int64_t, int, bool>())
      .def("split", split, arg(), arg().noconvert());
  nb::class_<Contexts>(module, "Contexts")
      .def("__init__",
           [](Contexts* self, int count, Levels rows, Levels columns) {
             new (self) Contexts{count, copy_of(rows), copy_of(columns)};
           })
      .def("tally", tally, arg(), arg().noconvert());
  nb::class_<PlaneCoder>(module, "PlaneCoder")
      .def("__init__",
           [](PlaneCoder* self, const Fields& fields, const Contexts& contexts,
              Array<const uint16_t, 1> frequencies) {
             new (self) PlaneCoder(fields, contexts, copy_of(frequencies));
           })
      .def("encode", encode);
  module.def("decode_fields", decode, arg(), arg(), arg(), arg(), arg(), arg().noconvert(), arg());
}

}  // namespace compress
