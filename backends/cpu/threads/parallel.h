// Sharing a step's work among threads.
#pragma once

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

// The work for one column of a matmul. A weight that is used only a few times costs its loading.
inline double matmul_work(double rows, std::int64_t depth) {
  return std::max(rows, 4.0) * static_cast<double>(depth);
}

// Where part `index` starts, of `parts` nearly equal parts of [0, count).
inline std::int64_t part_start(std::int64_t count, std::int64_t parts, std::int64_t index) {
  return count / parts * index + count % parts * index / parts;
}

// Calls body(thread, first, last) on ranges that cover [0, count), and polls for interrupts before
// each. Ranges are handed out on demand, so a thread that loses its core holds up little. If `body`
// throws, the rest is left undone.
void parallel_for(int threads, std::int64_t count,
                  absl::FunctionRef<void(int, std::int64_t, std::int64_t)> body);

constexpr int kMostShares = 64;

// Calls body(phase, share) for every share of each phase, and ends one phase before it begins the
// next. `body` may throw only by polling for interrupts. Each share has a thread, and so stays in
// one cache; but the others take over while that thread has no core, where a barrier would wait for
// it at every phase.
void parallel_phases(int shares, std::int64_t phases,
                     absl::FunctionRef<void(std::int64_t, int)> body);

}  // namespace fuseline::cpu
