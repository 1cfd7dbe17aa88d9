// The experts of a mixture: weights of one shape, of which only the chosen ones are read.
#pragma once

#include <span>
#include <vector>

#include "linear.h"
#include "threads.h"

namespace compress {

class GroupedLinear {
 public:
  // The experts must outlive it.
  explicit GroupedLinear(std::vector<const Linear*> experts) : experts_(std::move(experts)) {
    require(!experts_.empty() && !std::count(experts_.begin(), experts_.end(), nullptr),
            "no weight");
    rows = experts_[0]->rows, columns = experts_[0]->columns;
    for (const Linear* expert : experts_)
      require(expert->rows == rows && expert->columns == columns, "the experts differ in shape");
  }

  // y[i] = W[chosen[i]] x[i]. An expert is read once for each run of inputs that chose it, and an
  // index of no expert gives zeros.
  void multiply(const float* x, std::span<const int64_t> chosen, float* y, int threads) const {
    std::vector<size_t> starts;
    for (size_t i = 0; i <= chosen.size(); ++i)
      if (i == 0 || i == chosen.size() || chosen[i] != chosen[i - 1]) starts.push_back(i);
    // With enough runs, a thread takes whole ones, and waits for the others only once.
    const int64_t runs = starts.size() - 1;
    const bool by_run = runs >= 2 * threads;
    parallel_for(runs, by_run ? threads : 1, [&](int64_t run) {
      const int64_t first = starts[run], count = starts[run + 1] - first;
      if (const size_t index = chosen[first]; index < experts_.size())
        experts_[index]->multiply(x + first * columns, count, y + first * rows, rows,
                                  by_run ? 1 : threads);
      else
        std::fill_n(y + first * rows, count * rows, 0.0f);
    });
  }

  int64_t rows, columns;

 private:
  std::vector<const Linear*> experts_;
};

}  // namespace compress
