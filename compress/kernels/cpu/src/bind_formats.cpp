// The leaves and nodes, for Python. A weight keeps alive what it was made of.
#include <nanobind/stl/array.h>

#include <algorithm>

#include "arrays.h"
#include "factored.h"
#include "grouped.h"
#include "nodes.h"
#include "rebuilt.h"
#include "scattered.h"
#include "sparse.h"

namespace compress {
namespace {

using Raw = Array<const uint8_t, 1>;

template <class Index>
void bind_sparse(nb::module_& module, const char* name) {
  nb::class_<SparseLinear<Index>, Linear>(module, name)
      .def(
          "__init__",
          [](SparseLinear<Index>* self, int64_t columns, Array<const Index, 2> indices,
             Array<const uint16_t, 2> values) {
            require(indices.size() == values.size(), "each index needs a value");
            new (self) SparseLinear<Index>(indices.shape(0), columns, indices.shape(1),
                                           indices.data(), values.data());
          },
          nb::arg(), nb::arg().noconvert(), nb::arg().noconvert(), nb::keep_alive<1, 3>(),
          nb::keep_alive<1, 4>());
}

template <class Node, class Second>
void bind_node(nb::module_& module, const char* name) {
  nb::class_<Node, Linear>(module, name)
      .def(nb::init<const Linear&, const Second&>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>());
}

// Replaces x by what a weight behind this transform and rounding takes it for.
void as_rounded(Array<float, 2> x, const Transform* transform, const Rounding& rounding,
                int threads) {
  const int64_t columns = x.shape(1);
  require(columns > 0 && (!transform || transform->columns() == columns), "bad input width");
  nb::gil_scoped_release unlocked;
  parallel_for(x.shape(0), threads, [&](int64_t index) {
    float* token = x.data() + index * columns;
    if (!transform) return round_inputs(token, columns, rounding, token);
    const Temporary changed(columns);
    transform->apply(token, changed.data);
    round_inputs(changed.data, columns, rounding, changed.data);
    transform->invert(changed.data, token);
  });
}

using Halves = std::vector<Array<const uint16_t, 2>>;

void init_stack(StackLinear* self, std::vector<Array<const uint8_t, 2>> signs, Halves lefts,
                Halves rights) {
  require(!signs.empty() && lefts.size() == signs.size() && rights.size() == signs.size(),
          "a level lacks a part");
  const int64_t rows = lefts[0].shape(0), rank = lefts[0].shape(1), columns = rights[0].shape(1);
  std::vector<SignedRow> levels;
  for (size_t k = 0; k < signs.size(); ++k) {
    require(has_shape(signs[k], rows, divide_up(columns, 8)) && has_shape(lefts[k], rows, rank) &&
                has_shape(rights[k], rank, columns),
            "a level has the wrong shape");
    levels.push_back({signs[k].data(), lefts[k].data(), rights[k].data(), int(rank)});
  }
  new (self) StackLinear(rows, columns, levels);
}

void multiply_grouped(const GroupedLinear& weights, Array<const float, 2> x,
                      Array<const int64_t, 1> chosen, Array<float, 2> y, int threads) {
  const int64_t count = chosen.size();
  require(has_shape(x, count, weights.columns) && has_shape(y, count, weights.rows) && threads > 0,
          "the inputs or the outputs have the wrong shape");
  nb::gil_scoped_release unlocked;
  weights.multiply(x.data(), {chosen.data(), chosen.size()}, y.data(), threads);
}

void bind_structured(nb::module_& module) {
  using nb::arg, nb::keep_alive;
  nb::class_<GroupedLinear>(module, "GroupedLinear")
      .def(nb::init<std::vector<const Linear*>>(), keep_alive<1, 2>())
      .def("multiply", multiply_grouped, arg().noconvert(), arg().noconvert(), arg().noconvert(),
           arg());
  nb::class_<MaskedLinear, Linear>(module, "MaskedLinear")
      .def(
          "__init__",
          [](MaskedLinear* self, const Linear& values, int64_t columns, Raw bitmaps) {
            new (self) MaskedLinear(values, columns, {bitmaps.data(), bitmaps.size()});
          },
          arg(), arg(), arg().noconvert(), keep_alive<1, 2>(), keep_alive<1, 4>());
  nb::class_<StackLinear, Linear>(module, "StackLinear")
      .def("__init__", init_stack, arg().noconvert(), arg().noconvert(), arg().noconvert(),
           keep_alive<1, 2>(), keep_alive<1, 3>(), keep_alive<1, 4>());
  nb::class_<ScatteredLinear, Linear>(module, "ScatteredLinear")
      .def("__init__", [](ScatteredLinear* self, int64_t rows, int64_t columns,
                          Array<const int64_t, 1> places, Array<const float, 1> values) {
        require(places.size() == values.size(), "each place needs a value");
        new (self) ScatteredLinear(rows, columns, places.size(), places.data(), values.data());
      });
  nb::class_<PivotedLinear, Linear>(module, "PivotedLinear")
      .def(nb::init<const Linear&, const Linear&, std::vector<int32_t>>(), keep_alive<1, 2>(),
           keep_alive<1, 3>());
  nb::class_<NetworkLinear, Linear>(module, "NetworkLinear")
      .def(
          "__init__",
          [](NetworkLinear* self, const Linear& first, const Linear& middle, const Linear& last,
             std::array<int64_t, 3> copies) {
            new (self) NetworkLinear({&first, &middle, &last}, copies);
          },
          keep_alive<1, 2>(), keep_alive<1, 3>(), keep_alive<1, 4>());
}

}  // namespace

void bind_formats(nb::module_& module) {
  using nb::arg;
  nb::enum_<Leaf>(module, "Leaf")
      .value("float32", Leaf::float32)
      .value("float16", Leaf::float16)
      .value("bfloat16", Leaf::bfloat16)
      .value("float8", Leaf::float8)
      .value("normal_float", Leaf::normal_float)
      .value("table2", Leaf::table2)
      .value("table3", Leaf::table3)
      .value("table4", Leaf::table4)
      .value("windowed", Leaf::windowed)
      .value("rf8", Leaf::rf8)
      .value("planes2", Leaf::planes2)
      .value("planes3", Leaf::planes3)
      .value("planes4", Leaf::planes4)
      .value("integer2", Leaf::integer2)
      .value("integer3", Leaf::integer3)
      .value("integer4", Leaf::integer4)
      .value("integer5", Leaf::integer5)
      .value("integer6", Leaf::integer6)
      .value("integer7", Leaf::integer7)
      .value("integer8", Leaf::integer8);
  nb::class_<TileLinear, Linear>(module, "TileLinear")
      .def_ro_static("slack", &TileLinear::kSlack)
      .def(
          "__init__",
          [](TileLinear* self, Raw codes, Raw scales, Leaf leaf, int64_t rows, int64_t columns,
             int64_t group, int64_t scale_rows) {
            new (self) TileLinear(leaf, rows, columns, group, scale_rows,
                                  {codes.data(), codes.size()}, {scales.data(), scales.size()});
          },
          arg().noconvert(), arg().noconvert(), arg(), arg(), arg(), arg(), arg(),
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
  bind_sparse<int16_t>(module, "SparseLinear16");
  bind_sparse<int32_t>(module, "SparseLinear32");

  nb::class_<Transform>(module, "Transform")
      .def(nb::init<std::vector<float>, std::vector<int32_t>, int64_t>());
  nb::class_<Rounding> rounding(module, "Rounding");
  nb::enum_<Rounding::Type>(rounding, "Type")
      .value("int", Rounding::integer)
      .value("fp8", Rounding::fp8)
      .value("nvfp4", Rounding::nvfp4)
      .value("mxfp4", Rounding::mxfp4);
  rounding.def("__init__", [](Rounding* self, Rounding::Type type, int bits, int64_t group,
                              int64_t wide, int64_t residual, float scale) {
    require(bits >= 2 && bits <= 8 && group > 0 && group <= 1 << 30 && group % 16 == 0,
            "bad rounding");
    new (self) Rounding{type, bits, group, wide, residual, scale};
  });
  module.def("as_rounded", as_rounded, arg().noconvert(), arg().none(), arg(), arg());

  bind_node<SumLinear, Linear>(module, "SumLinear");
  bind_node<ProductLinear, Linear>(module, "ProductLinear");
  bind_node<TransformedLinear, Transform>(module, "TransformedLinear");
  bind_node<RoundedLinear, Rounding>(module, "RoundedLinear");
  bind_structured(module);
}

}  // namespace compress
