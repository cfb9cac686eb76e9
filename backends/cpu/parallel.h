// Threads. They are OpenMP's, so that oneDNN shares them.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>

#include "absl/functional/function_ref.h"

namespace fuseline::cpu {

// How many of `available` threads a step is worth. `work` counts multiply-adds of a matrix product.
inline int threads_for(double work, int available) {
  constexpr double kWorkPerThread = 1e6;  // About ten times what it costs to start one.
  return static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, available));
}

// The work of taking one element through one simple pointwise op.
constexpr double kElementWork = 4;

// The work for one column of a product. A weight that is used only a few times costs its loading.
inline double product_work(double rows, std::int64_t depth) {
  return std::max(rows, 4.0) * static_cast<double>(depth);
}

// Calls body(thread, first, last) on ranges that cover [0, count). `body` must not throw. Ranges
// are handed out on demand, so a thread that loses its core holds up little.
template <class Body>
void parallel_for(int threads, std::int64_t count, const Body& body) {
  if (threads == 1 || count <= 1) {
    body(0, 0, count);
    return;
  }
  const std::int64_t ranges = std::min<std::int64_t>(count, std::int64_t{16} * threads);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (std::int64_t range = 0; range < ranges; ++range) {
    body(omp_get_thread_num(), count * range / ranges, count * (range + 1) / ranges);
  }
}

constexpr int kMostShares = 64;

// Calls body(phase, share) for every share of each phase, and ends one phase before it begins the
// next. `body` must not throw. Each share has a thread, and so stays in one cache; but the others
// take over while that thread has no core, where a barrier would wait for it at every phase.
void parallel_phases(int shares, std::int64_t phases,
                     absl::FunctionRef<void(std::int64_t, int)> body);

// Sets how many threads oneDNN takes in this thread's calls, until the end of the scope.
class LibraryThreads {
 public:
  explicit LibraryThreads(int threads) { omp_set_num_threads(threads); }
  LibraryThreads(const LibraryThreads&) = delete;
  LibraryThreads& operator=(const LibraryThreads&) = delete;
  ~LibraryThreads() { omp_set_num_threads(saved_); }

 private:
  int saved_ = omp_get_max_threads();
};

}  // namespace fuseline::cpu
