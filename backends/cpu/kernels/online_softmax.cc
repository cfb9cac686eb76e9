#include "backends/cpu/kernels/online_softmax.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/online_softmax.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/cpu/kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fuseline::cpu::HWY_NAMESPACE {
namespace {

// Raises the maximum to `largest`, if that is higher.
HWY_INLINE void raise_to(float largest, RunningSoftmax& softmax) {
  softmax.decay = 1;
  if (!(largest > softmax.largest)) return;
  if (softmax.total != 0) softmax.decay = std::exp(double{softmax.largest} - largest);
  softmax.total *= softmax.decay;
  softmax.largest = largest;
}

// Writes the scores plus the biases, and returns the largest.
HWY_INLINE float add_biases(float* sums, std::int64_t count, const float* scores,
                            std::same_as<const float*> auto... biases) {
  const auto add = [&](std::int64_t at, std::int64_t lanes) HWY_ATTR {
    const Floats sum = (load_first(scores + at, lanes) + ... + load_first(biases + at, lanes));
    store_first(sum, sums + at, lanes);
    return sum;
  };
  constexpr std::int64_t kStep = kLanes;
  Floats largest = splat(-kInfinity);
  std::int64_t i = 0;
  for (; i + 4 * kStep <= count; i += 4 * kStep) {
    const Floats left = hn::Max(add(i, kStep), add(i + kStep, kStep));
    const Floats right = hn::Max(add(i + 2 * kStep, kStep), add(i + 3 * kStep, kStep));
    largest = hn::Max(largest, hn::Max(left, right));
  }
  for (; i < count; i += kStep) {
    const auto is_inside = hn::FirstN(kFloats, count - i);
    largest = hn::IfThenElse(is_inside, hn::Max(largest, add(i, count - i)), largest);
  }
  return hn::GetLane(hn::MaxOfLanes(kFloats, largest));
}

// Leaves one row of whole scores in the place of its weights, and returns the largest.
HWY_INLINE float complete_scores(const ScoreTile& tile, std::int64_t row, std::int64_t count) {
  const float* scores = tile.scores + row * tile.columns;
  float* sums = tile.weights + row * tile.columns;
  const auto bias = [&](int index) {
    return static_cast<const float*>(tile.biases[index].data) + row * tile.biases[index].row_stride;
  };
  static_assert(kMostBiases == 2);
  if (tile.biases.empty()) return add_biases(sums, count, scores);
  if (tile.biases.size() == 1) return add_biases(sums, count, scores, bias(0));
  return add_biases(sums, count, scores, bias(0), bias(1));
}

// e^x for x up to 0, and zero below 2^-125. It is cheaper than saturating_exp, because its relative
// error may grow with |x|, as that of a difference of scores does anyway.
HWY_INLINE Floats weight_of(Floats x) {
  constexpr hn::ScalableTag<std::uint32_t> kBits;
  const Floats log2e = splat(std::numbers::log2e_v<float>);
  const Floats biased = hn::MulAdd(x, log2e, splat(kExponentRounder));
  const Floats r = hn::MulSub(x, log2e, biased - splat(kExponentRounder));
  const Floats power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kBits, biased)));
  // A minimax fit of 2^r for |r| <= 1/2, with a relative error of 1e-7.
  const Floats fit =
      polynomial(r, 1, 0.693147F, 0.24022242F, 0.05550734F, 0.009671518F, 0.0013264735F);
  return hn::IfThenZeroElse(x < splat(-87), power * fit);
}

// Replaces `count` scores by e^(score - offset), and returns the sum of those.
HWY_INLINE float exponentiate(float* row, std::int64_t count, float offset) {
  Floats sums = splat(0);
  std::int64_t i = 0;
#pragma GCC unroll 4
  for (; i + kLanes <= count; i += kLanes) {
    const Floats weights = weight_of(load(row + i) - splat(offset));
    store(weights, row + i);
    sums += weights;
  }
  if (i < count) {
    const Floats weights = weight_of(load_first(row + i, count - i) - splat(offset));
    store_first(weights, row + i, count - i);
    sums += hn::IfThenElseZero(hn::FirstN(kFloats, count - i), weights);
  }
  return hn::GetLane(hn::SumOfLanes(kFloats, sums));
}

}  // namespace

// All the maxima come first, so that no row's exponentials wait for its own.
HWY_FLATTEN void weigh_tile(const ScoreTile& tile, const RunningRows& running) {
  const std::int64_t columns = tile.columns;
  const auto seen_by = [&](std::int64_t row) {
    return std::clamp<std::int64_t>(tile.visible + row, 0, columns);
  };
  for (std::int64_t row = 0; row < running.rows; ++row) {
    raise_to(complete_scores(tile, row, seen_by(row)), running.softmax[row]);
  }
  for (std::int64_t row = 0; row < running.rows; ++row) {
    RunningSoftmax& softmax = running.softmax[row];
    float* weights = tile.weights + row * columns;
    const float offset = softmax.largest == -kInfinity ? 0 : softmax.largest;
    softmax.total += exponentiate(weights, seen_by(row), offset);
    // A NaN shows in the total alone, so that a blind query can have zeros for it.
    std::fill(weights + (std::isnan(softmax.total) ? 0 : seen_by(row)), weights + columns, 0);
  }
}

void add_values(const float* values, const RunningRows& running) {
  const std::int64_t width = running.width;
  for (std::int64_t row = 0; row < running.rows; ++row, values += width) {
    double* sums = running.sums + row * width;
    const double decay = running.softmax[row].decay;
#pragma omp simd
    for (std::int64_t i = 0; i < width; ++i) sums[i] = sums[i] * decay + values[i];
  }
}

void merge_rows(const RunningRows& other, const RunningRows& running) {
  const std::int64_t width = running.width;
  for (std::int64_t row = 0; row < running.rows; ++row) {
    RunningSoftmax& ours = running.softmax[row];
    RunningSoftmax theirs = other.softmax[row];
    raise_to(theirs.largest, ours);
    raise_to(ours.largest, theirs);
    ours.total += theirs.total;
    for (std::int64_t i = row * width; i < (row + 1) * width; ++i) {
      running.sums[i] = running.sums[i] * ours.decay + other.sums[i] * theirs.decay;
    }
  }
}

void divide_sums(const RunningRows& running, BlindQueries blind, float* to) {
  const std::int64_t width = running.width;
  for (std::int64_t row = 0; row < running.rows; ++row, to += width) {
    const double* sums = running.sums + row * width;
    const double total = running.softmax[row].total;
    const bool is_blind = (total == 0 && blind != BlindQueries::kNone) ||
                          (std::isnan(total) && blind == BlindQueries::kAnyNan);
    const double factor = is_blind ? 0 : 1 / total;
#pragma omp simd
    for (std::int64_t i = 0; i < width; ++i) to[i] = static_cast<float>(sums[i] * factor);
  }
}

}  // namespace fuseline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fuseline::cpu {

HWY_EXPORT(weigh_tile);
HWY_EXPORT(add_values);
HWY_EXPORT(merge_rows);
HWY_EXPORT(divide_sums);

void weigh_scores(const ScoreTile& tile, const RunningRows& running) {
  HWY_DYNAMIC_DISPATCH(weigh_tile)(tile, running);
}

void add_weighted_values(const float* values, const RunningRows& running) {
  HWY_DYNAMIC_DISPATCH(add_values)(values, running);
}

void merge_running_rows(const RunningRows& other, const RunningRows& running) {
  HWY_DYNAMIC_DISPATCH(merge_rows)(other, running);
}

void normalize_sums(const RunningRows& running, BlindQueries blind, float* to) {
  HWY_DYNAMIC_DISPATCH(divide_sums)(running, blind, to);
}

}  // namespace fuseline::cpu
#endif
