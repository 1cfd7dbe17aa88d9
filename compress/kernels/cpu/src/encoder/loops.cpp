// Compiled once for each instruction set, with ISA set to its name.
//
// Attention is bound by FP32 multiplications. A tile of queries lies along the lanes, so keys and
// values are broadcast from where they are, the softmax needs no sum across lanes, and no length
// or width has to be a multiple of anything. A query's result depends on nothing else in its batch.
#include "loops.h"

#pragma GCC diagnostic ignored "-Wunused-function"
#include "../decoder/cache_readers.h"
#include "../decoder/elementwise_loops.h"

namespace compress::encoder_loops {
namespace {

using decoder_loops::exponential;
using decoder_loops::sigmoid;

constexpr int kTileRows = kRegisters == 32 ? 12 : 6;
constexpr int kKeysInCache = 96;  // Their values and weights stay in L1.

void normalise(const float* x, const float* weight, const float* bias, float eps, int64_t count,
               float* out) {
  const auto mean_of = [&](auto term) {
    Floats sums{};
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) sums += term(load<Floats>(x + i));
    float total = sum_of(sums);
    for (; i < count; ++i) total += term(x[i]);
    return total / count;
  };
  const float mean = mean_of([](auto v) { return v; });
  const float variance = mean_of([=](auto v) { return (v - mean) * (v - mean); });
  const float inverse = 1 / __builtin_sqrtf(variance + eps);
  for (int64_t i = 0; i < count; ++i) out[i] = (x[i] - mean) * inverse * weight[i] + bias[i];
}

void add(float* __restrict sum, const float* x, const float* gains, int64_t count) {
  if (gains)
    for (int64_t i = 0; i < count; ++i) sum[i] += x[i] * gains[i];
  else
    for (int64_t i = 0; i < count; ++i) sum[i] += x[i];
}

// By formula 7.1.26 of Abramowitz and Stegun, whose erf is within 1.5e-7.
ALWAYS_INLINE Floats gelu(Floats x) {
  const Floats t = 1.0f / (1.0f + 0.23164189f * absolute(x));
  Floats series = splat<Floats>(1.061405429f / 2);
  for (const float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = series * t + term / 2;
  const Floats tail = series * t * exponential(-0.5f * x * x);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

template <class Function>
ALWAYS_INLINE void transform(float* x, int64_t count, Function function) {
  int64_t i = 0;
  _Pragma("GCC unroll 2") for (; i + kLanes <= count; i += kLanes)
      store(x + i, function(load<Floats>(x + i)));
  if (Floats last{}; i < count) {
    memcpy(&last, x + i, (count - i) * sizeof(float));
    last = function(last);
    memcpy(x + i, &last, (count - i) * sizeof(float));
  }
}

void activate(Nonlinearity kind, float* x, int64_t count) {
  if (kind == Nonlinearity::gelu)
    transform(x, count, [](Floats v) { return gelu(v); });
  else if (kind == Nonlinearity::gelu_tanh)
    transform(x, count, [](Floats v) { return v * sigmoid(v * (1.5957691f + 0.07135481f * v * v)); });
  else if (kind == Nonlinearity::silu)
    transform(x, count, [](Floats v) { return v * sigmoid(v); });
  else
    transform(x, count, [](Floats v) { return v < 0.0f ? 0.0f : v; });
}

// A matrix of scalars, whose element (row, k) is at row * row_stride + k * step.
struct Scalars {
  const float* data;
  int64_t row_stride, step;
};

// c[Rows, Vectors] = a[Rows, depth] b[depth, Vectors], plus what c held if `adds`.
template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const Scalars a, const Floats* b, int64_t depth,
                                             Floats* c, bool adds) {
  Floats sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = adds ? c[r * Vectors + v] : Floats{};
  const float* column = a.data;
  for (int64_t k = 0; k < depth; ++k, column += a.step) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats factor = splat<Floats>(column[r * a.row_stride]);
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += factor * b[k * Vectors + v];
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vectors; ++v) c[r * Vectors + v] = sums[r][v];
}

// The same for any rows. They are shared out evenly, as a small tile waits on its own sums.
template <int Vectors>
void multiply(const Scalars a, int64_t rows, const Floats* b, int64_t depth, Floats* c, bool adds) {
  for (int64_t row = 0, tiles = divide_up(rows, kTileRows); tiles; --tiles) {
    const int count = rows - row >= tiles * kTileRows ? kTileRows : int(rows - row) / int(tiles);
    with_constant<1, kTileRows>(count, [&](auto height) {
      multiply_tile<height.value, Vectors>({a.data + row * a.row_stride, a.row_stride, a.step}, b,
                                           depth, c + row * Vectors, adds);
    });
    row += count;
  }
}

// Turns scores[keys, Vectors] into weights, and gives the inverse of each query's sum.
template <int Vectors>
ALWAYS_INLINE void exponentiate(Floats* scores, int64_t keys, Floats* inverses) {
  Floats peaks[Vectors], sums[Vectors] = {};
  UNROLL for (int v = 0; v < Vectors; ++v) peaks[v] = scores[v];
  for (int64_t key = 1; key < keys; ++key)
    UNROLL for (int v = 0; v < Vectors; ++v) peaks[v] = larger(peaks[v], scores[key * Vectors + v]);
  for (int64_t key = 0; key < keys; ++key)
    UNROLL for (int v = 0; v < Vectors; ++v) {
      Floats& score = scores[key * Vectors + v];
      sums[v] += score = exponential(score - peaks[v]);
    }
  UNROLL for (int v = 0; v < Vectors; ++v) inverses[v] = 1.0f / sums[v];
}

template <int Vectors>
void attend_tile(const EncoderHead& head, int64_t first, int count, float* work) {
  constexpr int kQueries = Vectors * kLanes;
  const int width = head.width;
  const int64_t keys = head.key_count;
  float *queries = work, *sums = queries + width * kQueries, *scores = sums + width * kQueries;
  const auto vectors = [](float* floats) { return reinterpret_cast<Floats*>(floats); };

  if (count < kQueries) memset(queries, 0, width * kQueries * sizeof(float));
  for (int query = 0; query < count; ++query)
    for (int i = 0; i < width; ++i)
      queries[i * kQueries + query] = head.queries[(first + query) * head.stride + i] * head.scale;
  multiply<Vectors>({head.keys, width, 1}, keys, vectors(queries), width, vectors(scores), false);
  for (int query = 0; head.bias && query < count; ++query) {
    const float* bias = head.bias + head.positions[first + query] * head.bias_stride;
    for (int64_t key = 0; key < keys; ++key)
      scores[key * kQueries + query] += bias[head.positions[key]];
  }

  Floats inverses[Vectors];
  exponentiate<Vectors>(vectors(scores), keys, inverses);
  for (int v = 0; head.received && v < Vectors; ++v) {
    const Floats shares = (Ints)lane_numbers() + v * kLanes < count ? inverses[v] : 0.0f;
    for (int64_t key = 0; key < keys; ++key)
      head.received[key] += sum_of(vectors(scores)[key * Vectors + v] * shares);
  }
  for (int64_t key = 0; key < keys; key += kKeysInCache)
    multiply<Vectors>({head.values + key * width, 1, width}, width, vectors(scores) + key * Vectors,
                      smaller(kKeysInCache, keys - key), vectors(sums), key > 0);
  for (int query = 0; query < count; ++query) {
    const float inverse = inverses[query / kLanes][query % kLanes];
    float* out = head.out + (first + query) * head.out_stride;
    for (int i = 0; i < width; ++i) out[i] = sums[i * kQueries + query] * inverse;
  }
}

void attend(const EncoderHead& head, int64_t first, int64_t count, float* work) {
  static_assert(attention_work(1, 0) >= 2 * kLanes);
  for (const int64_t stop = first + count; first < stop; first += 2 * kLanes) {
    if (stop - first > kLanes)
      attend_tile<2>(head, first, smaller(2 * kLanes, stop - first), work);
    else
      attend_tile<1>(head, first, stop - first, work);
  }
}

// A lone query is bound by reading the cache, so its lanes run along the head.
void attend_cached(const CachedHead& head, const float* query, float* weights, float* out) {
  const int width = head.width;
  decoder_loops::with_exact_reader(head.type, [&]<class Reader>(Reader read) {
    const int row_bytes = width * Reader::kBits / 8;
    float peak = kHidden, total = 0;
    for (int64_t key = 0; key < head.count; ++key) {
      Floats products{};
      for (int i = 0; i < width; i += kLanes)
        products += load<Floats>(query + i) * read(head.keys + key * row_bytes, i);
      weights[key] = sum_of(products) * head.scale + (head.bias ? head.bias[key] : 0);
      peak = weights[key] > peak ? weights[key] : peak;
    }
    transform(weights, head.count, [&](Floats scores) { return exponential(scores - peak); });
    memset(out, 0, width * sizeof(float));
    for (int64_t key = 0; key < head.count; ++key) {
      total += weights[key];
      for (int i = 0; i < width; i += kLanes)
        store(out + i, load<Floats>(out + i) + weights[key] * read(head.values + key * row_bytes, i));
    }
    for (int i = 0; i < width; ++i) out[i] /= total;
  });
}

void multiply_exactly(const int8_t* weights, int64_t count, int64_t columns, const int16_t* x,
                      int32_t* sums) {
  for (int64_t row = 0; row < count; ++row, weights += columns) {
    uint32_t sum = 0;
    for (int64_t i = 0; i < columns; ++i) sum += int16_t(weights[i]) * x[i];
    sums[row] = sum;
  }
}

}  // namespace

extern const EncoderLoops ISA;
const EncoderLoops ISA = {normalise, add, activate, attend, attend_cached, multiply_exactly};

}  // namespace compress::encoder_loops
