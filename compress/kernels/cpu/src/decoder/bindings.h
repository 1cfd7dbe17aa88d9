// What the decoder's bindings share. A cache holds the arrays that it points into, and checks them.
#pragma once

#include "../arrays.h"
#include "attention.h"

namespace compress {

struct OwningLayerCache : LayerCache {
  nb::object held;
  std::vector<const Page*> pages;
};

struct OwningRecurrentCache : RecurrentCache {
  nb::object held;
};

void bind_cache(nb::module_& module);
void bind_parts(nb::module_& module);

inline std::vector<float> copy_of(const MaybeArray<float, 1>& values) {
  if (!values) return {};
  return {values->data(), values->data() + values->size()};
}

}  // namespace compress
