// Sums of values under softmax weights, for scores that arrive a tile at a time.
#pragma once

#include <cstdint>
#include <limits>
#include <span>

#include "backends/cpu/kernels/copy.h"
#include "passes/attention/body.h"

namespace fuseline::cpu {

// The softmax of one query over the keys so far. A key's weight is e^(score - largest).
struct RunningSoftmax {
  double total = 0;  // Of the weights. It is NaN for good after a score that is NaN or +infinity.
  double decay = 1;  // What the latest tile did to the earlier weights. It is always finite.
  float largest = -std::numeric_limits<float>::infinity();
};

// The state of some queries. It is in float64, so that the error does not grow with the keys.
struct RunningRows {
  RunningSoftmax* softmax;
  double* sums;  // [rows, width]
  std::int64_t rows;
  std::int64_t width;

  [[nodiscard]] RunningRows slice(std::int64_t first, std::int64_t count) const {
    return {softmax + first, sums + first * width, count, width};
  }
};

constexpr int kMostBiases = 2;

// Dense rows of scores, and where their weights go, which may be the same place.
struct ScoreTile {
  const float* scores;
  // These are added to the scores in turn. They are float32, and dense along each row.
  std::span<const View> biases;
  float* weights;
  std::int64_t columns;
  // Row r sees this many columns plus r, and the others weigh nothing. It may be out of range.
  std::int64_t visible;
};

// Turns the scores into weights. `add_weighted_values` must follow.
void weigh_scores(const ScoreTile& tile, const RunningRows& running);
// `values` is the tile's weights times its values, as dense rows.
void add_weighted_values(const float* values, const RunningRows& running);
// Takes in the state of the same queries over other keys.
void merge_running_rows(const RunningRows& other, const RunningRows& running);
// Writes the sums over their totals, as dense rows.
void normalize_sums(const RunningRows& running, BlindQueries blind, float* to);

}  // namespace fuseline::cpu
