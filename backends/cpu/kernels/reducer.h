// Reductions, a dense tile at a time, in 64-bit totals.
#pragma once

#include <cstdint>

#include "ops/reduction.h"

namespace fuseline::cpu {

// A tile's shape, and which of its axes survive the reduction.
struct Fold {
  std::int64_t rows;
  std::int64_t columns;
  bool keeps_rows;
  bool keeps_columns;

  [[nodiscard]] std::int64_t result_rows() const { return keeps_rows ? rows : 1; }
  [[nodiscard]] std::int64_t result_columns() const { return keeps_columns ? columns : 1; }
  [[nodiscard]] std::int64_t results() const { return result_rows() * result_columns(); }
};

// The state of a reduction takes this much for each result. The totals come first, dense.
constexpr std::int64_t kStateBytes = 24;

struct Reducer {
  // Clears the state. `first` is the reduction's first tile, which is still to be added.
  void (*begin)(void* state, const void* first, const Fold& fold);
  void (*add)(void* state, const void* tile, const Fold& fold);
  // Takes in another state, which began with the same tile.
  void (*merge)(void* state, const void* other, const Fold& fold);
  // Turns the totals, of `count` elements each, into the results.
  void (*finish)(void* state, std::int64_t count, const Fold& fold);

  ElementType tile_type;
  ElementType accumulator_type;
};

Reducer reducer_for(ReduceKind kind, ElementType type);

}  // namespace fuseline::cpu
