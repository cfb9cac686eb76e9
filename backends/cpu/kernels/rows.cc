#include "backends/cpu/kernels/rows.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/rows.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/cpu/kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fuseline::cpu::HWY_NAMESPACE {
namespace {

// Sums term(x) over a row. Long rows go in pieces, so that the rounding error does not grow.
template <class Term>
HWY_INLINE float sum_row(const float* row, std::int64_t width, Term term) {
  constexpr std::int64_t kPiece = 256 * kLanes;
  double total = 0;
  for (std::int64_t i = 0; i < width;) {
    const std::int64_t end = std::min(width, i + kPiece);
    Floats sums = splat(0);
    for (; i + kLanes <= end; i += kLanes) sums += term(load(row + i));
    if (i < end) {
      sums += hn::IfThenElseZero(hn::FirstN(kFloats, end - i), term(load_first(row + i, end - i)));
    }
    total += hn::GetLane(hn::SumOfLanes(kFloats, sums));
    i = end;
  }
  return static_cast<float>(total);
}

template <class Function>
HWY_INLINE void map_row(const float* from, float* to, std::int64_t width, Function function) {
  std::int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) store(function(load(from + i)), to + i);
  if (i < width) store_first(function(load_first(from + i, width - i)), to + i, width - i);
}

HWY_INLINE Floats largest_in_row(const float* row, std::int64_t width) {
  Floats largest = splat(-kInfinity);
  for (std::int64_t i = 0; i < width; i += kLanes) {
    const auto is_inside = hn::FirstN(kFloats, std::min<std::int64_t>(width - i, kLanes));
    largest = hn::IfThenElse(is_inside, hn::Max(largest, load_first(row + i, width - i)), largest);
  }
  return hn::MaxOfLanes(kFloats, largest);
}

// For the rare row whose sums overflow float32, or that is not finite.
HWY_NOINLINE void normalize_in_double(const Normalize& op, const float* from, float* to,
                                      std::int64_t width) {
  const auto count = static_cast<double>(width);
  double mean = 0;
  double variance = 0;
  for (std::int64_t i = 0; op.centered && i < width; ++i) mean += from[i];
  mean /= count;
  for (std::int64_t i = 0; i < width; ++i) variance += (from[i] - mean) * (from[i] - mean) / count;
  const double scale = 1 / std::sqrt(variance + op.epsilon);
  for (std::int64_t i = 0; i < width; ++i) to[i] = static_cast<float>((from[i] - mean) * scale);
}

}  // namespace

// The mean is kept in two parts, the first element and the mean distance from it, so a mean far
// larger than the deviation costs no precision. Rows go in groups, whose sums overlap in time.
void normalize_rows(const Normalize& op, const float* from, float* to, std::int64_t rows,
                    std::int64_t width) {
  constexpr std::int64_t kGroup = 8;
  const float share = 1 / static_cast<float>(width);
  for (std::int64_t first = 0; first < rows; first += kGroup) {
    const std::int64_t count = std::min(kGroup, rows - first);
    std::array<float, kGroup> shifts = {};
    std::array<float, kGroup> means = {};
    std::array<float, kGroup> variances = {};
    for (int i = 0; op.centered && i < count; ++i) {
      const float* row = from + (first + i) * width;
      shifts[i] = row[0];
      means[i] = share * sum_row(row, width, [&](Floats x) HWY_ATTR { return x - splat(row[0]); });
    }
    const auto centered = [&](Floats x, int i)
                              HWY_ATTR { return x - splat(shifts[i]) - splat(means[i]); };
    for (int i = 0; i < count; ++i) {
      variances[i] = share * sum_row(from + (first + i) * width, width, [&](Floats x) HWY_ATTR {
                       return centered(x, i) * centered(x, i);
                     });
    }
    for (int i = 0; i < count; ++i) {
      const std::int64_t at = (first + i) * width;
      if (!std::isfinite(variances[i])) {
        normalize_in_double(op, from + at, to + at, width);
        continue;
      }
      const Floats scale = splat(1 / std::sqrt(variances[i] + static_cast<float>(op.epsilon)));
      map_row(from + at, to + at, width, [&](Floats x) HWY_ATTR { return centered(x, i) * scale; });
    }
  }
}

void softmax_rows(const Softmax& op, const float* from, float* to, std::int64_t rows,
                  std::int64_t width) {
  for (std::int64_t row = 0; row < rows; ++row, from += width, to += width) {
    const Floats largest = largest_in_row(from, width);
    const auto weight = [&](Floats x) HWY_ATTR { return saturating_exp(x - largest); };
    if (op.logarithm) {
      const Floats offset = splat(std::log(sum_row(from, width, weight)));
      map_row(from, to, width, [&](Floats x) HWY_ATTR { return x - largest - offset; });
    } else {
      map_row(from, to, width, weight);
      const Floats scale = splat(1 / sum_row(to, width, [](Floats x) HWY_ATTR { return x; }));
      map_row(to, to, width, [&](Floats x) HWY_ATTR { return x * scale; });
    }
  }
}

}  // namespace fuseline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fuseline::cpu {

HWY_EXPORT(normalize_rows);
HWY_EXPORT(softmax_rows);

void transform_rows(const Normalize& op, const float* from, float* to, std::int64_t rows,
                    std::int64_t width) {
  HWY_DYNAMIC_DISPATCH(normalize_rows)(op, from, to, rows, width);
}

void transform_rows(const Softmax& op, const float* from, float* to, std::int64_t rows,
                    std::int64_t width) {
  HWY_DYNAMIC_DISPATCH(softmax_rows)(op, from, to, rows, width);
}

}  // namespace fuseline::cpu
#endif
