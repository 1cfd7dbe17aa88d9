// NumPy's arrays, as the bindings take them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

namespace compress {

namespace nb = nanobind;

template <class Value, int Axes>
using Array = nb::ndarray<Value, nb::ndim<Axes>, nb::c_contig, nb::device::cpu>;

template <class Value, int Axes>
using MaybeArray = std::optional<Array<const Value, Axes>>;

// Of the leading axes.
template <class AnyArray, class... Sizes>
bool has_shape(const AnyArray& array, Sizes... sizes) {
  int axis = 0;
  return ((int64_t(array.shape(axis++)) == int64_t(sizes)) && ...);
}

template <class AnyArray>
auto data_or_null(const std::optional<AnyArray>& array) {
  return array ? array->data() : nullptr;
}

}  // namespace compress
