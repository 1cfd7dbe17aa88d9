// The Python module. Every shape and index is checked here, before a loop sees it.
#include <atomic>

#include "arrays.h"
#include "integer.h"
#include "isa.h"
#include "threads.h"

using namespace compress;

namespace compress {
void bind_decoder(nb::module_& module);
void bind_encoder(nb::module_& module);
void bind_entropy(nb::module_& module);
void bind_formats(nb::module_& module);
}  // namespace compress

namespace {

void multiply(const Linear& weight, Array<const float, 2> x, Array<float, 2> y, int threads) {
  const int64_t tokens = x.shape(0);
  require(has_shape(x, tokens, weight.columns), "the input's width is not the weight's");
  require(has_shape(y, tokens, weight.rows), "the output has the wrong shape");
  require(threads > 0, "there must be a thread");
  nb::gil_scoped_release unlocked;
  weight.multiply(x.data(), tokens, y.data(), weight.rows, threads);
}

void decode_rows(const Linear& weight, Array<const int64_t, 1> rows, Array<float, 2> values,
                 int threads) {
  require(has_shape(values, rows.size(), weight.columns), "the output has the wrong shape");
  for (size_t i = 0; i < rows.size(); ++i)
    if (rows(i) < 0 || rows(i) >= weight.rows) throw nb::index_error("token id out of range");
  nb::gil_scoped_release unlocked;
  parallel_for(rows.size(), threads, [&](int64_t i) {
    weight.decode_row(rows(i), values.data() + i * weight.columns);
  });
}

void add_moments_of(Array<float, 2> sums, Array<const float, 2> a, Array<const float, 2> b,
                    int threads) {
  require(a.shape(0) == b.shape(0) && has_shape(sums, a.shape(1), b.shape(1)), "shapes differ");
  nb::gil_scoped_release unlocked;
  add_moments(sums.data(), a.data(), b.data(), a.shape(0), a.shape(1), b.shape(1), threads);
}

void best_paths(Array<const float, 2> targets, Array<const float, 2> feedback,
                Array<const float, 1> weights, Array<uint8_t, 2> codes, Array<float, 2> levels,
                Array<float, 1> losses, int bits, int threads) {
  const int64_t steps = targets.shape(0), rows = targets.shape(1);
  require(steps <= kPathSteps && bits >= kFewestTrellisBits && bits <= kMostTrellisBits,
          "there is no such trellis");
  require(has_shape(feedback, steps, steps) && int64_t(weights.size()) == steps &&
              has_shape(codes, steps, rows) && has_shape(levels, steps, rows) &&
              int64_t(losses.size()) == rows && threads > 0,
          "shapes differ");
  const Paths paths{targets.data(), feedback.data(), weights.data(), codes.data(), levels.data(),
                    losses.data(),  rows,            int(steps),     bits};
  nb::gil_scoped_release unlocked;
  parallel_for(divide_up(rows, 64), threads, [&](int64_t task) {
    current_isa().best_paths(paths, 64 * task, smaller(64 * task + 64, rows));
  });
}

void try_candidates(Array<const float, 2> targets, Array<const float, 1> weights,
                    Array<const float, 2> steps, Array<const float, 2> offsets,
                    MaybeArray<float, 2> feedback, MaybeArray<float, 1> table, float lowest,
                    float highest, Array<int64_t, 1> best, std::optional<Array<float, 2>> errors,
                    int threads) {
  const int64_t columns = targets.shape(0), rows = targets.shape(1), candidates = steps.shape(0);
  require(columns <= kSweptColumns && candidates > 0 && candidates < 1 << 20 && threads > 0 &&
              has_shape(weights, columns) && has_shape(steps, candidates, rows) &&
              has_shape(offsets, candidates, rows) && has_shape(best, rows) &&
              (!feedback || has_shape(*feedback, columns, columns)) &&
              (!table || has_shape(*table, 16)) && (!errors || has_shape(*errors, columns, rows)),
          "shapes differ");
  const Trials trials{targets.data(), data_or_null(feedback), weights.data(), steps.data(),
                      offsets.data(), data_or_null(table), lowest, highest, best.data(),
                      data_or_null(errors), rows, int(columns), int(candidates)};
  nb::gil_scoped_release unlocked;
  parallel_for(divide_up(rows, kSweptRows), threads, [&](int64_t task) {
    current_isa().try_candidates(trials, kSweptRows * task, smaller(kSweptRows * (task + 1), rows));
  });
}

// The sum of what work(0) ... work(threads - 1) return, side by side.
template <class Work>
int64_t on_each_thread(int threads, Work work) {
  require(threads > 0, "there must be a thread");
  nb::gil_scoped_release unlocked;
  std::atomic<int64_t> total{0};
  parallel_for(threads, threads, [&](int64_t part) { total += work(part); });
  return total;
}

int64_t read_through(Array<const uint8_t, 1> memory, int threads) {
  return on_each_thread(threads, [&](int64_t part) {
    const int64_t share = memory.size() / threads;
    return current_isa().read_through(memory.data() + part * share, share);
  });
}

int64_t multiply_bytes(int64_t rounds, int threads) {
  return on_each_thread(threads, [&](int64_t) { return current_isa().multiply_bytes(rounds); });
}

using Zeros = std::optional<Array<uint8_t, 2>>;

StoredIntegers stored(const IntegerLinear& weight, const Array<uint8_t, 2>& codes,
                      const Array<uint8_t, 2>& scales, const Zeros& zeros) {
  require(has_shape(codes, weight.rows, weight.row_bytes()), "the codes have the wrong shape");
  require(has_shape(scales, weight.rows, weight.groups() * weight.stored_scale_bytes()),
          "the scales have the wrong shape");
  require(zeros ? has_shape(*zeros, weight.rows, weight.groups()) : true, "bad zero points");
  require(zeros.has_value() != weight.layout.symmetric, "zero points go with asymmetric weights");
  return {codes.data(), scales.data(), zeros ? zeros->data() : nullptr};
}

// Holds the array that Python allocated for it.
struct OwningIntegerLinear : IntegerLinear {
  using IntegerLinear::IntegerLinear;
  Array<uint8_t, 1> memory;
};

OwningIntegerLinear* pack_integers(int64_t columns, Code code, int64_t group, float tolerance,
                                   ScaleType scale_type, std::vector<float> factors,
                                   Array<uint8_t, 2> codes, Array<uint8_t, 2> scales, Zeros zeros,
                                   nb::callable allocate, int threads) {
  auto weight = std::make_unique<OwningIntegerLinear>(codes.shape(0), columns, code, group, !zeros,
                                                      tolerance, scale_type, std::move(factors));
  const StoredIntegers from = stored(*weight, codes, scales, zeros);
  weight->memory = nb::cast<Array<uint8_t, 1>>(allocate(weight->bytes()), false);
  require(int64_t(weight->memory.size()) == weight->bytes(), "the memory has the wrong size");
  nb::gil_scoped_release unlocked;
  weight->pack(from, weight->memory.data(), threads);
  return weight.release();
}

void unpack_integers(const OwningIntegerLinear& weight, Array<uint8_t, 2> codes,
                     Array<uint8_t, 2> scales, Zeros zeros, int threads) {
  const StoredIntegers to = stored(weight, codes, scales, zeros);
  nb::gil_scoped_release unlocked;
  weight.unpack(to, threads);
}

void recode_ternary(Array<const uint8_t, 2> fractions, Array<uint8_t, 2> codes, int64_t columns,
                    int threads) {
  const int64_t rows = codes.shape(0), from = divide_up(columns, 80) * 16, to = divide_up(columns, 4);
  require(has_shape(fractions, rows, from) && has_shape(codes, rows, to), "shapes differ");
  nb::gil_scoped_release unlocked;
  parallel_for(rows, threads, [&](int64_t row) {
    ternary_to_two_bits(fractions.data() + row * from, columns, codes.data() + row * to);
  });
}

}  // namespace

NB_MODULE(_native, module) {
  using nb::arg;
  nb::set_leak_warnings(false);  // A model may well be alive at exit.
  bind_decoder(module);

  module.def("supported_isas", [] {
    nb::list names;
    for (const Isa* const* isa = supported_isas(); *isa; ++isa) names.append((*isa)->name);
    return names;
  });
  module.def("current_isa", [] { return current_isa().name; });
  module.def("use_isa", use_isa);
  module.def("read_through", read_through, arg().noconvert(), arg());
  module.def("multiply_bytes", multiply_bytes);

  module.def("add_moments", add_moments_of, arg().noconvert(), arg().noconvert(), arg().noconvert(),
             arg());

  module.def("best_paths", best_paths, arg().noconvert(), arg().noconvert(), arg().noconvert(),
             arg().noconvert(), arg().noconvert(), arg().noconvert(), arg(), arg());

  module.def("try_candidates", try_candidates, arg(), arg(), arg(), arg(), arg().none(),
             arg().none(), arg(), arg(), arg().noconvert(), arg().noconvert().none(), arg());

  nb::class_<Linear>(module, "Linear")
      .def("multiply", multiply, arg().noconvert(), arg().noconvert(), arg())
      .def("decode_rows", decode_rows, arg().noconvert(), arg().noconvert(), arg());

  nb::class_<OwningIntegerLinear, Linear>(module, "IntegerLinear")
      .def("unpack", unpack_integers, arg().noconvert(), arg().noconvert(),
           arg().noconvert().none(), arg());
  nb::enum_<ScaleType>(module, "ScaleType")
      .value("float16", ScaleType::float16)
      .value("uint8", ScaleType::uint8)
      .value("e4m3", ScaleType::e4m3)
      .value("e8m0", ScaleType::e8m0)
      .value("none", ScaleType::none);
  nb::enum_<Levels>(module, "Levels")
      .value("even", Levels::even)
      .value("fp4", Levels::fp4)
      .value("non_linear", Levels::non_linear)
      .value("normal_float", Levels::normal_float)
      .value("trellis", Levels::trellis)
      .value("by_row", Levels::by_row)
      .value("quads", Levels::quads);
  module.def("set_quad_codebook", [](Array<const uint8_t, 2> entries) {
    require(has_shape(entries, kQuadEntries, 4), "the codebook has the wrong shape");
    memcpy(quad_codebook, entries.data(), sizeof quad_codebook);
  });
  nb::class_<Code>(module, "Code")
      .def("__init__", [](Code* self, int bits, Levels levels, int group, int field_bits,
                          bool has_offsets) {
        new (self) Code{bits, levels, group, field_bits, has_offsets};
      });
  module.def("ternary_to_two_bits", recode_ternary, arg().noconvert(), arg().noconvert(), arg(),
             arg());
  module.def("pack_integers", pack_integers, arg(), arg(), arg(), arg(), arg(), arg(),
             arg().noconvert(), arg().noconvert(), arg().noconvert().none(), arg(), arg());
  bind_formats(module);
  bind_entropy(module);
  bind_encoder(module);
}
