// Caches for Python. Each object holds the arrays that it points into, and has checked them.
#pragma once

#include "../arrays.h"
#include "attention.h"

namespace compress {

struct OwningLayerCache : LayerCache {
  // Throws unless the step fits.
  void check(const Tokens&, int64_t query_heads) const;

  int64_t sequences, query_heads = 0;
  nb::object held;
  std::vector<std::vector<const Page*>> pages;
  std::vector<History> history_of;
};

// Where a step's tokens go in a cache.
struct Place {
  MaybeArray<bool, 2> visible;
  int64_t past, seen, tiled;
  int threads;

  Tokens checked(int64_t sequences, int64_t tokens) const;
};

void bind_cache(nb::module_& module);

}  // namespace compress
