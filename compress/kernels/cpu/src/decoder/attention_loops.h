// Attention over packed pages and then exact rows, with a running softmax over spans of keys.
//
// One query is bound by reading the cache, and its lanes run along the head: codes are decoded in
// registers. A tile of queries is bound by arithmetic, and its lanes run across the queries: a span
// is widened once, keys and values are broadcast, and the softmax needs no sum across lanes.
#pragma once

#include "../integer_layout.h"
#include "cache_readers.h"
#include "elementwise_loops.h"

namespace compress::decoder_loops {
namespace {

ALWAYS_INLINE Floats capped(const Head& head, Floats scores) {
  return head.softcap ? head.softcap * (2 * sigmoid(scores * (2 / head.softcap)) - 1) : scores;
}

ALWAYS_INLINE Floats weight_of(Floats scores, Floats peak) {
  return scores == kHidden ? 0.0f : exponential(scores - peak);
}

// What the sums of values are multiplied by at the end. A lane with no query gets zero.
ALWAYS_INLINE Floats inverse_total(const Head& head, Floats total, Floats peak) {
  return total == 0 ? 0.0f : 1 / (total + weight_of(splat<Floats>(head.sink), peak));
}

// Neighbouring rows of one head.
struct Span {
  const Rows &keys, &values;
  int64_t row, position;  // Of the first. Packed rows have negative positions.
  int count;
  const Page* next;  // The page after theirs, if there is one.
  int64_t at;        // The head's rows before them in their own page.

  // The same place in the next page. Reading takes long enough for it to arrive.
  ALWAYS_INLINE const uint8_t* ahead(Rows Page::*side, int head, const uint8_t* otherwise) const {
    if (!next) return otherwise;
    const Rows& rows = next->*side;
    return rows.codes + smaller(next->starts[head] + at, next->starts[head + 1]) * rows.row_bytes;
  }
};

// Pages lie apart, so the hardware can't guess what comes next.
ALWAYS_INLINE void prefetch_start(const Head& head, const Page& page, int rows) {
  const auto prefetch = [](const void* from, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch((const char*)from + at, 0, 2);
  };
  const int64_t start = page.starts[head.number];
  for (const Rows* side : {&page.keys, &page.values}) {
    if (!has_nibbles(*side, head.width))
      prefetch(side->codes + start * side->row_bytes, rows * side->row_bytes);
    if (side->scales) prefetch(side->scales + start * side->groups, 4 * rows);
    if (side->channel_offsets)
      prefetch(side->channel_offsets + head.number * head.width, 2 * head.width);
  }
}

// Calls body(span) for the positions from `from` to `end`, at most `size` at a time.
template <class Body>
ALWAYS_INLINE void for_spans(const Head& head, int64_t from, int64_t end, int size, Body body) {
  const int64_t row_bytes = head.width * (head.type == CacheType::float32 ? 4 : 2);
  const Page exact{{head.type, static_cast<uint8_t*>(head.keys), row_bytes},
                   {head.type, static_cast<uint8_t*>(head.values), row_bytes},
                   nullptr,
                   head.history.tokens};
  for (int64_t index = 0; index <= head.history.count; ++index) {
    const bool packed = index < head.history.count;
    const Page& page = packed ? *head.history.pages[index] : exact;
    const int64_t start = packed ? page.starts[head.number] : 0;
    const int64_t count = packed ? page.starts[head.number + 1] - start : end;
    const int64_t position = page.first - head.history.tokens;
    const Page* next = index + 1 < head.history.count ? head.history.pages[index + 1] : nullptr;
    if (next) prefetch_start(head, *next, size);
    for (int64_t at = from > position ? from - position : 0; at < count; at += size)
      body(Span{page.keys, page.values, start + at, position + at, int(smaller(size, count - at)),
                next, at});
  }
}

// A tile of queries

constexpr int kQueryVectors = kRegisters == 32 ? 4 : 2, kQueryLanes = kQueryVectors * kLanes;
constexpr int kTileKeys = 32, kRowsAtOnce = 4;
typedef Floats Row[kQueryVectors];

// c[i] = keep * c[i] + the sum over j of a[i * i_stride + j * j_stride] * b[j]. No `keep` is 0.
ALWAYS_INLINE void multiply_rows(Row* c, int rows, const Floats* keep, const float* a, int i_stride,
                                 int j_stride, const Row* b, int depth) {
  for (int first = 0; first < rows; first += kRowsAtOnce, a += kRowsAtOnce * i_stride) {
    Row sums[kRowsAtOnce];
    UNROLL for (int i = 0; i < kRowsAtOnce; ++i)
      UNROLL for (int v = 0; v < kQueryVectors; ++v)
        sums[i][v] = keep ? keep[v] * c[first + i][v] : Floats{};
    for (int j = 0; j < depth; ++j)
      UNROLL for (int i = 0; i < kRowsAtOnce; ++i)
        UNROLL for (int v = 0; v < kQueryVectors; ++v)
          sums[i][v] += a[i * i_stride + j * j_stride] * b[j][v];
    UNROLL for (int i = 0; i < kRowsAtOnce; ++i)
      UNROLL for (int v = 0; v < kQueryVectors; ++v) c[first + i][v] = sums[i][v];
  }
}

void attend_lanes(const Head head, int64_t position, int count, const float* queries,
                  int64_t query_stride, float* out, int64_t out_stride) {
  const int width = head.width;
  Row turned[kMaxHeadWidth], sums[kMaxHeadWidth], scores[kTileKeys], peak, total = {}, keep;
  alignas(64) float widened[kTileKeys * kMaxHeadWidth + 2 * kLanes];
  memset(turned, 0, width * sizeof(Row));
  memset(sums, 0, divide_up(width, kRowsAtOnce) * kRowsAtOnce * sizeof(Row));
  memset(widened, 0, (kTileKeys * width + 2 * kLanes) * sizeof(float));
  for (int query = 0; query < count; ++query)
    for (int i = 0; i < width; ++i)
      turned[i][query / kLanes][query % kLanes] = head.scale * queries[query * query_stride + i];
  for (Floats& lanes : peak) lanes = splat<Floats>(kHidden);

  // Spans start at multiples of their size, so a query's result doesn't depend on its tile.
  const int window = smaller(head.window, 1 << 30);
  const int64_t from = (position + 1 - window) & -kTileKeys;
  const int64_t end = head.image_end ? head.image_end : position + count;
  const int youngest = head.image_end ? -(1 << 30) : 0;
  for_spans(head, from, end, kTileKeys, [&](const Span& span) {
    const int keys = span.count;
    widen_rows(span.keys, head.number, span.row, keys, width, widened);
    multiply_rows(scores, keys, nullptr, widened, width, 1, turned, width);
    for (int v = 0; v < kQueryVectors; ++v) {
      const Floats before = peak[v];
      for (int key = 0; key < keys; ++key) {
        const Ints age = (Ints)lane_numbers() + int(position + v * kLanes - span.position - key);
        const Ints seen = (Words)(age - youngest) < unsigned(window) - youngest;
        scores[key][v] = seen ? capped(head, scores[key][v]) : kHidden;
        peak[v] = larger(peak[v], scores[key][v]);
      }
      keep[v] = exponential(before - peak[v]);
      total[v] *= keep[v];
      for (int key = 0; key < keys; ++key)
        total[v] += scores[key][v] = weight_of(scores[key][v], peak[v]);
    }
    widen_rows(span.values, head.number, span.row, keys, width, widened);
    multiply_rows(sums, width, keep, widened, 1, width, scores, keys);
  });

  for (int v = 0; v < kQueryVectors; ++v) total[v] = inverse_total(head, total[v], peak[v]);
  for (int query = 0; query < count; ++query) {
    const int v = query / kLanes, lane = query % kLanes;
    for (int i = 0; i < width; ++i) out[query * out_stride + i] = sums[i][v][lane] * total[v][lane];
  }
}

void attend_tile(const Head& head, int64_t position, int count, const float* queries,
                 int64_t query_stride, float* out, int64_t out_stride) {
  for (int first = 0; first < count; first += kQueryLanes)
    attend_lanes(head, position + first, smaller(kQueryLanes, count - first),
                 queries + first * query_stride, query_stride, out + first * out_stride,
                 out_stride);
}

// One query

constexpr int kSpanKeys = 64;

// Lane i of the result is the sum of the lanes of x[i].
template <int Width = kLanes / 2, class Vector>
ALWAYS_INLINE Vector sums_of(Vector* x) {
  const Ints upper = (lane_numbers() & Width) != 0;
  UNROLL for (int i = 0; i < Width; ++i) {
    const Vector far = upper ? x[i] : x[i + Width];
    Vector swapped;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = far[lane ^ Width];
    x[i] = (upper ? x[i + Width] : x[i]) + swapped;
  }
  if constexpr (Width == 1)
    return x[0];
  else
    return sums_of<Width / 2>(x);
}

// The query's products with up to kLanes keys.
template <class Reader>
ALWAYS_INLINE Floats score(const Reader& read, const float* query, const uint8_t* keys, int count,
                           int width) {
  const int row_bytes = width * Reader::kBits / 8;
  for (int i = 0; i < kLanes * row_bytes; i += 64)
    __builtin_prefetch(keys + kSpanKeys * row_bytes + i, 0, 2);
  Floats products[kLanes] = {};
  for (int i = 0; i < width; i += kLanes)
    UNROLL for (int key = 0; key < kLanes; ++key) products[key] +=
        load<Floats>(query + i) * read(keys + smaller(key, count - 1) * row_bytes, i);
  return sums_of(products);
}

template <int Vectors, class Reader>
ALWAYS_INLINE void add_columns(const Reader& read, float* out, int column, Floats keep,
                               const float* weights, const uint8_t* row, int count, int width) {
  const int row_bytes = width * Reader::kBits / 8;
  Floats sums[Vectors];
  UNROLL for (int v = 0; v < Vectors; ++v) sums[v] = keep * load<Floats>(out + column + v * kLanes);
  for (int key = 0; key < count; ++key, row += row_bytes)
    UNROLL for (int v = 0; v < Vectors; ++v) {
      if (v * kLanes * Reader::kBits % 512 == 0)
        __builtin_prefetch(row + kSpanKeys * row_bytes + (column + v * kLanes) * Reader::kBits / 8,
                           0, 2);
      sums[v] += weights[key] * read(row, column + v * kLanes);
    }
  UNROLL for (int v = 0; v < Vectors; ++v) store(out + column + v * kLanes, sums[v]);
}

// Whether a row's factors can be applied to its score or its weight instead.
ALWAYS_INLINE bool has_one_scale(const Rows& rows) {
  return rows.type != CacheType::sparse && rows.groups == 1 && !rows.offsets && !rows.exponents;
}

ALWAYS_INLINE void apply_scales(const Rows& rows, const Span& span, float* x) {
  if (!rows.scales) return;
  uint16_t last[kSpanKeys] = {};
  const uint16_t* scales = rows.scales + span.row;
  if (span.count % kLanes) scales = (uint16_t*)memcpy(last, scales, 2 * span.count);
  for (int i = 0; i < span.count; i += kLanes)
    store(x + i, load<Floats>(x + i) * load_halves(scales + i));
}

void score_nibbles(const Head& head, const Span& span, const RoundedQuery& query, float* scores) {
  const NibbleLevels levels(span.keys, head.number);
  const int width = head.width, count = span.count;
  const uint8_t* keys = span.keys.codes + span.row * (width / 2);
  const uint8_t* ahead = span.ahead(&Page::keys, head.number, keys);
  for (int key = 0; key < count; key += kLanes, keys += kLanes * width / 2) {
    for (int i = 0; i < kLanes * width / 2; i += 64, ahead += 64) __builtin_prefetch(ahead, 0, 2);
    Ints products[kLanes];
    if (key + kLanes <= count)
      multiply_nibbles(levels, query, keys, kLanes, width, products);
    else
      multiply_nibbles(levels, query, keys, count - key, width, products);
    store(scores + key, to_floats(sums_of(products) - 128 * query.sum) * query.step);
  }
}

void score_span(const Head& head, const Span& span, const float* query,
                const RoundedQuery& rounded, float* scores) {
  const int width = head.width, count = span.count;
  const Rows& keys = span.keys;
  const auto score_all = [&]<class Reader>(const Reader& read, const uint8_t* rows) {
    for (int key = 0; key < count; key += kLanes, rows += kLanes * width * Reader::kBits / 8)
      store(scores + key, key + kLanes <= count ? score(read, query, rows, kLanes, width)
                                                : score(read, query, rows, count - key, width));
  };
  alignas(64) float work[kSpanKeys * kMaxHeadWidth];
  if (!has_one_scale(keys)) {
    widen_rows(keys, head.number, span.row, count, width, work);
    return score_all(Float32{}, reinterpret_cast<uint8_t*>(work));
  }
  // The channels' factors go to the query.
  Floats shift{};
  for (int i = 0, at = head.number * width; keys.channel_offsets && i < width; i += kLanes) {
    const Floats part = load<Floats>(query + i);
    shift += part * load_halves(keys.channel_offsets + at + i);
    if (keys.channel_scales) store(work + i, part * load_halves(keys.channel_scales + at + i));
  }
  if (keys.channel_scales) query = work;
  if (has_nibbles(keys, width))
    score_nibbles(head, span, rounded, scores);
  else
    with_rows(keys, head.number, span.row, count, width, (uint8_t*)(work + width), score_all);
  apply_scales(keys, span, scores);
  const float common = sum_of(shift);
  for (int i = 0; i < count; i += kLanes) store(scores + i, load<Floats>(scores + i) + common);
}

// out = keep * out + the weighted values, of which nibbles go to `shuffled` instead. That is null
// if there are no pages. It may change the weights.
void add_span(const Head& head, const Span& span, Floats keep, float* weights, float* out,
              float* shuffled) {
  const int width = head.width, count = span.count;
  const Rows& values = span.values;
  for (int i = 0; shuffled && i < width; i += kLanes)
    store(shuffled + i, keep * load<Floats>(shuffled + i));
  if (has_nibbles(values, width) && !values.channel_offsets) {
    for (int i = 0; i < width; i += kLanes) store(out + i, keep * load<Floats>(out + i));
    apply_scales(values, span, weights);
    const uint8_t* codes = values.codes + span.row * (width / 2);
    const uint8_t* ahead = span.ahead(&Page::values, head.number, codes);
    return add_nibbles<kSpanKeys>({values, head.number}, codes, ahead, weights, count, width,
                                  shuffled);
  }
  const auto add_all = [&](const auto& read, const uint8_t* rows) {
    int i = 0;
    for (; i + 4 * kLanes <= width; i += 4 * kLanes)
      add_columns<4>(read, out, i, keep, weights, rows, count, width);
    for (; i < width; i += kLanes) add_columns<1>(read, out, i, keep, weights, rows, count, width);
  };
  alignas(64) float work[kSpanKeys * kMaxHeadWidth];
  if (!has_one_scale(values) || values.channel_offsets) {
    widen_rows(values, head.number, span.row, count, width, work);
    return add_all(Float32{}, reinterpret_cast<uint8_t*>(work));
  }
  apply_scales(values, span, weights);
  with_rows(values, head.number, span.row, count, width, (uint8_t*)work, add_all);
}

void attend(const Head& head, int64_t position, const float* query, float* out) {
  const int width = head.width;
  if (width % kLanes) return attend_lanes(head, position, 1, query, 0, out, 0);
  Floats peak = splat<Floats>(kHidden), total{};
  memset(out, 0, width * sizeof(float));
  const bool may_have_nibbles = kLanes == 8 && head.history.count && width % kNibbleColumns == 0;
  RoundedQuery rounded;
  alignas(64) float shuffled[kMaxHeadWidth];
  if (may_have_nibbles) {
    rounded.round(query, width);
    memset(shuffled, 0, width * sizeof(float));
  }
  for_spans(head, position + 1 - head.window, position + 1, kSpanKeys, [&](const Span& span) {
    const Floats before = peak;
    alignas(64) float weights[kSpanKeys];
    score_span(head, span, query, rounded, weights);
    for (int key = 0; key < span.count; key += kLanes) {
      const Ints seen = (Ints)lane_numbers() < span.count - key;
      const Floats scores = seen ? capped(head, load<Floats>(weights + key) * head.scale) : kHidden;
      peak = larger(peak, scores);
      store(weights + key, scores);
    }
    peak = splat<Floats>(largest_of(peak));
    const Floats keep = exponential(before - peak);
    total *= keep;
    for (int key = 0; key < span.count; key += kLanes) {
      store(weights + key, weight_of(load<Floats>(weights + key), peak));
      total += load<Floats>(weights + key);
    }
    add_span(head, span, keep, weights, out, may_have_nibbles ? shuffled : nullptr);
  });
  for (int i = 0; may_have_nibbles && i < width; ++i) out[i] += shuffled[place_of(i, kLanes)];
  const float inverse = inverse_total(head, splat<Floats>(sum_of(total)), peak)[0];
  for (int i = 0; i < width; ++i) out[i] *= inverse;
}

}  // namespace
}  // namespace compress::decoder_loops
