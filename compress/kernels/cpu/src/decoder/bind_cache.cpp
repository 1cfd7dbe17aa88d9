#include "bindings.h"

#include <bit>

#include "../isa.h"
#include "../linear.h"
#include "../threads.h"
#include "loops.h"

namespace compress {
namespace {

int64_t bytes_of_exact(CacheType type) {
  require(type <= CacheType::float16, "an exact row must be of floats");
  return type == CacheType::float32 ? 4 : 2;
}

struct OwningRows : Rows {
  int64_t count, heads, width;
  nb::object held;
};

// FP16 comes as its bits.
void init_rows(OwningRows* self, CacheType type, int64_t heads, int64_t width, int bits,
               Array<const uint8_t, 2> codes, MaybeArray<float, 2> levels,
               MaybeArray<uint16_t, 2> scales, MaybeArray<uint16_t, 2> offsets,
               MaybeArray<uint8_t, 2> exponents, MaybeArray<uint16_t, 2> channel_scales,
               MaybeArray<uint16_t, 2> channel_offsets, MaybeArray<uint8_t, 2> byte_levels) {
  const int64_t count = codes.shape(0), row_bytes = codes.shape(1);
  const int64_t groups = scales ? scales->shape(1) : exponents ? exponents->shape(1) : 1;
  const auto fits = [](const auto& array, int64_t rows, int64_t columns) {
    return !array || has_shape(*array, rows, columns);
  };
  require(width > 0 && groups > 0 && width % (16 * groups) == 0, "groups must be whole sixteens");
  if (type == CacheType::sparse)
    require(row_bytes >= width / 8 && row_bytes % 2 == 0, "a bitmap is cut short");
  else if (type == CacheType::table)
    require(levels && bits >= 1 && bits <= 4 && 8 * row_bytes == width * bits, "bad table codes");
  else
    require(row_bytes == width * (type >= CacheType::int8 ? 1 : bytes_of_exact(type)), "bad codes");
  require(fits(levels, heads, 16) && fits(byte_levels, heads, 16) &&
              fits(scales, count, groups) && fits(offsets, count, groups) &&
              fits(exponents, count, groups) && fits(channel_scales, heads, width) &&
              fits(channel_offsets, heads, width),
          "a factor has the wrong shape");
  require((scales || !offsets) && (channel_offsets || !channel_scales), "a factor is missing");
  new (self) OwningRows{
      {type, codes.data(), row_bytes, bits, data_or_null(levels), int(groups), data_or_null(scales),
       data_or_null(offsets), data_or_null(exponents), data_or_null(channel_scales),
       data_or_null(channel_offsets), data_or_null(byte_levels)},
      count,
      heads,
      width,
      nb::make_tuple(codes, levels, scales, offsets, exponents, channel_scales, channel_offsets,
                     byte_levels)};
}

struct OwningPage : Page {
  int64_t width;
  std::vector<int32_t> held_starts;
  nb::object held;
};

void init_page(OwningPage* self, const OwningRows& keys, const OwningRows& values,
               std::vector<int32_t> starts, int64_t first) {
  require(int64_t(starts.size()) == keys.heads + 1 && starts.size() > 1 && starts[0] == 0 &&
              starts.back() == keys.count && std::is_sorted(starts.begin(), starts.end()),
          "the heads do not divide the rows");
  require(values.count == keys.count && values.heads == keys.heads && values.width == keys.width,
          "keys and values differ in shape");
  const int32_t* data = starts.data();
  new (self) OwningPage{{keys, values, data, first},
                        keys.width,
                        std::move(starts),
                        nb::make_tuple(keys.held, values.held)};
}

// Exact rows come as bytes, because NumPy has no BF16.
void init_layer(OwningLayerCache* self, Array<uint8_t, 4> exact, CacheType type, nb::tuple pages,
                int64_t packed_tokens, MaybeArray<float, 4> bases,
                std::optional<Array<uint8_t, 3>> queries) {
  const int64_t heads = exact.shape(1), capacity = exact.shape(2), row_bytes = exact.shape(3);
  const int64_t sides = exact.shape(0), width = row_bytes / bytes_of_exact(type);
  require(sides >= 1 && sides <= 2 && heads > 0 && width > 0 && width <= kMaxHeadWidth &&
              capacity < 1 << 30 && packed_tokens >= 0,
          "the cache has the wrong shape");
  OwningLayerCache layer;
  static_cast<LayerCache&>(layer) = {exact.data(), type, capacity, int(heads), int(width)};
  layer.is_latent = sides == 1;
  layer.held = nb::make_tuple(exact, pages, bases, queries);
  for (nb::handle item : pages) {
    const OwningPage& page = nb::cast<const OwningPage&>(item);
    require(page.width == width && int64_t(page.held_starts.size()) == heads + 1,
            "a page is from another cache");
    layer.pages.push_back(&page);
  }
  layer.history = {layer.pages.data(), int64_t(layer.pages.size()), packed_tokens};
  if (bases) {
    layer.bases = bases->data();
    layer.basis_heads = bases->shape(1);
    require(
        width % 16 == 0 && has_shape(*bases, 3, layer.basis_heads == 1 ? 1 : heads, width, width),
        "the bases have the wrong shape");
  }
  if (queries) {
    layer.queries = queries->data();
    layer.query_heads = queries->shape(0);
    layer.kept_queries = queries->shape(1);
    require(int64_t(queries->shape(2)) == row_bytes, "the kept queries have the wrong shape");
  }
  new (self) OwningLayerCache(std::move(layer));
}

void init_recurrent(OwningRecurrentCache* self, Array<float, 1> before,
                    std::vector<Array<float, 1>> after) {
  RecurrentCache states{int64_t(before.size()), before.data(), {}};
  require(!after.empty(), "a step must leave a state");
  for (const auto& state : after) {
    require(state.size() == before.size(), "the states differ in size");
    states.after.push_back(state.data());
  }
  new (self) OwningRecurrentCache{std::move(states), nb::make_tuple(before, after)};
}

void attend(const OwningLayerCache& cache, Array<float, 3> qkv, Array<float, 3> out, int64_t past,
            bool tiled, int64_t window, float scale, float softcap, MaybeArray<float, 1> sinks,
            int threads) {
  const int64_t tokens = out.shape(0), heads = out.shape(1);
  const Attention attention{heads, cache.kv_heads, cache.width,   window,
                            scale, softcap,        copy_of(sinks)};
  attention.check(&cache, past, tokens);
  require(has_shape(qkv, tokens, heads + 2 * cache.kv_heads, cache.width) &&
              has_shape(out, tokens, heads, cache.width) && (!sinks || has_shape(*sinks, heads)) &&
              tokens > 0 && window > 0 && threads > 0,
          "the queries have the wrong shape");
  const LayerState layers[] = {{&cache}};
  const Segment segments[] = {{0, tokens, past, tiled ? tokens : 0, tokens, layers}};
  const Batch batch{segments, threads};
  nb::gil_scoped_release unlocked;
  attention.store(batch, 0, qkv.data());
  const PerToken queries{qkv.data(), (heads + 2 * cache.kv_heads) * cache.width};
  attention.attend(batch, 0, queries, out.data(), false);
}

void round_to_levels(Array<const float, 2> x, Array<const float, 1> levels, Array<uint8_t, 2> codes,
                     Array<float, 2> moments, float deviation, int threads) {
  const int64_t rows = x.shape(0), width = x.shape(1), count = levels.size();
  LevelGrid grid{std::countr_zero(levels.size()), deviation, {}, {}};
  require(count >= 2 && count <= 16 && count == 1 << grid.bits, "there is no such table");
  require(width % 16 == 0 && width <= kMaxHeadWidth && threads > 0 &&
              has_shape(codes, rows, width / 8 * grid.bits) && has_shape(moments, rows, 3),
          "shapes differ");
  std::copy_n(levels.data(), count, grid.levels);
  for (int i = 0; i + 1 < count; ++i) grid.upper_edges[i] = (levels(i) + levels(i + 1)) / 2;
  const DecoderLoops& loops = *current_isa().decoder;
  nb::gil_scoped_release unlocked;
  parallel_for(divide_up(rows, 256), threads, [&](int64_t task) {
    for (int64_t row = 256 * task; row < smaller(256 * task + 256, rows); ++row)
      loops.round_to_levels(grid, &x(row, 0), width, &codes(row, 0), &moments(row, 0));
  });
}

}  // namespace

void bind_cache(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<CacheType>(module, "CacheType")
      .value("float32", CacheType::float32)
      .value("bfloat16", CacheType::bfloat16)
      .value("float16", CacheType::float16)
      .value("int8", CacheType::int8)
      .value("float8", CacheType::float8)
      .value("table", CacheType::table)
      .value("sparse", CacheType::sparse);
  nb::class_<OwningRows>(module, "Rows")
      .def("__init__", init_rows, "type"_a, "heads"_a, "width"_a, "bits"_a, "codes"_a,
           "levels"_a = nb::none(), "scales"_a = nb::none(), "offsets"_a = nb::none(),
           "exponents"_a = nb::none(), "channel_scales"_a = nb::none(),
           "channel_offsets"_a = nb::none(), "byte_levels"_a = nb::none());
  nb::class_<OwningPage>(module, "Page").def("__init__", init_page);
  nb::class_<OwningRecurrentCache>(module, "RecurrentCache")
      .def("__init__", init_recurrent, "before"_a.noconvert(), "after"_a.noconvert());
  nb::class_<OwningLayerCache>(module, "LayerCache")
      .def("__init__", init_layer, "exact"_a.noconvert(), "type"_a, "pages"_a = nb::tuple(),
           "packed_tokens"_a = 0, "bases"_a = nb::none(), "queries"_a.noconvert() = nb::none())
      .def("attend", attend, "qkv"_a.noconvert(), "out"_a.noconvert(), "past"_a, "tiled"_a,
           "window"_a, "scale"_a, "softcap"_a, "sinks"_a.none(), "threads"_a);
  module.def("round_to_levels", round_to_levels, "x"_a, "levels"_a, "codes"_a.noconvert(),
             "moments"_a.noconvert(), "deviation"_a, "threads"_a);
}

}  // namespace compress
