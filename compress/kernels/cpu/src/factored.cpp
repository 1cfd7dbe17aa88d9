#include "factored.h"

#include "threads.h"

namespace compress {
namespace {

// out += the rows from `first` on, each times its share.
void add_rows(const Linear& weight, int64_t first, const float* shares, int64_t count, float* out) {
  const Temporary row(weight.columns);
  for (int64_t k = 0; k < count; ++k) {
    weight.decode_row(first + k, row.data);
    for (int64_t column = 0; column < weight.columns; ++column)
      out[column] += shares[k] * row.data[column];
  }
}

// [tokens, outer, inner, run] becomes [tokens, inner, outer, run].
void swap_axes(const float* x, int64_t tokens, int64_t outer, int64_t inner, int64_t run,
               float* out) {
  for (int64_t token = 0; token < tokens; ++token)
    for (int64_t o = 0; o < outer; ++o)
      for (int64_t i = 0; i < inner; ++i, x += run)
        std::copy_n(x, run, out + ((token * inner + i) * outer + o) * run);
}

}  // namespace

PivotedLinear::PivotedLinear(const Linear& basis, const Linear& mix, std::vector<int32_t> order)
    : Linear(basis.rows + mix.rows, basis.columns),
      basis_(basis),
      mix_(mix),
      order_(std::move(order)) {
  require(mix.columns == basis.rows && int64_t(order_.size()) == rows, "the factors do not fit");
  for (const int32_t row : order_) require(row >= 0 && row < rows, "a row is out of range");
}

void PivotedLinear::multiply(const float* x, int64_t tokens, float* y, int64_t y_stride,
                             int threads) const {
  const int64_t rank = basis_.rows;
  in_passes(tokens, [&](int64_t start, int64_t count) {
    const Temporary first(count * rank), all(count * rows);
    basis_.multiply(x + start * columns, count, first.data, rank, threads);
    mix_.multiply(first.data, count, all.data + rank, rows, threads);
    parallel_for(count, threads, [&](int64_t token) {
      float *own = all.data + token * rows, *out = y + (start + token) * y_stride;
      std::copy_n(first.data + token * rank, rank, own);
      for (int64_t row = 0; row < rows; ++row) out[row] = own[order_[row]];
    });
  });
}

void PivotedLinear::decode_row(int64_t row, float* values) const {
  const int64_t rank = basis_.rows;
  if (order_[row] < rank) return basis_.decode_row(order_[row], values);
  const Temporary shares(rank);
  mix_.decode_row(order_[row] - rank, shares.data);
  std::fill_n(values, columns, 0.0f);
  add_rows(basis_, 0, shares.data, rank, values);
}

NetworkLinear::NetworkLinear(std::array<const Linear*, 3> cores, std::array<int64_t, 3> copies)
    : Linear(cores[2]->rows * copies[2], cores[0]->columns * copies[0]),
      cores_(cores),
      copies_(copies) {
  for (int k = 1; k < 3; ++k)
    require(copies[k] > 0 && copies[k] < 1 << 16 && cores[k - 1]->rows % copies[k] == 0 &&
                cores[k - 1]->rows / copies[k] * copies[k - 1] == cores[k]->columns,
            "the cores do not fit");
}

void NetworkLinear::multiply(const float* x, int64_t tokens, float* y, int64_t y_stride,
                             int threads) const {
  int64_t widest = 0;
  for (int k = 0; k < 3; ++k) widest = std::max(widest, copies_[k] * cores_[k]->rows);
  in_passes(tokens, [&](int64_t start, int64_t count) {
    const Temporary in(count * widest), out(count * widest);
    for (int k = 0; k < 3; ++k) {
      const Linear& core = *cores_[k];
      if (k)
        swap_axes(out.data, count, copies_[k - 1], copies_[k], core.columns / copies_[k - 1],
                  in.data);
      core.multiply(k ? in.data : x + start * columns, count * copies_[k], out.data, core.rows,
                    threads);
    }
    for (int64_t token = 0; token < count; ++token)
      std::copy_n(out.data + token * rows, rows, y + (start + token) * y_stride);
  });
}

void NetworkLinear::decode_row(int64_t row, float* values) const {
  const Linear &first = *cores_[0], &middle = *cores_[1], &last = *cores_[2];
  const int64_t r = last.columns / copies_[1], s = first.rows / copies_[1];
  const Temporary outer(last.columns), inner(middle.columns);
  last.decode_row(row % last.rows, outer.data);
  std::fill_n(values, columns, 0.0f);
  for (int64_t q = 0; q < copies_[1]; ++q) {
    std::fill_n(inner.data, middle.columns, 0.0f);
    add_rows(middle, row / last.rows * r, outer.data + q * r, r, inner.data);
    for (int64_t b = 0; b < copies_[0]; ++b)
      add_rows(first, q * s, inner.data + b * s, s, values + b * first.columns);
  }
}

}  // namespace compress
