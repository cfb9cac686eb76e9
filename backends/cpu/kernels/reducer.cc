#include "backends/cpu/kernels/reducer.h"

#include <array>
#include <type_traits>

#include "backends/cpu/kernels/targets.h"
#include "ops/pointwise.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/reducer.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace fuseline::cpu::HWY_NAMESPACE {
namespace {

// The variance sums x - s and its square, where the shift s is the first element. That takes one
// pass, and cancels nothing however large the mean is.
template <ReduceKind kKind, class T>
class Reduction {
 public:
  static constexpr bool kSelects = kKind == ReduceKind::kMin || kKind == ReduceKind::kMax;
  using Accumulator = std::conditional_t<std::is_floating_point_v<T> && !kSelects, double, T>;

  static Reducer reducer() {
    return {begin, add, merge, finish, element_type_of<T>(), element_type_of<Accumulator>()};
  }

 private:
  static constexpr bool kIsVariance = kKind == ReduceKind::kVariance;
  // Enough independent totals along a row to fill the vector units.
  static constexpr int kChains = 32;

  struct State {
    State(void* data, const Fold& fold)
        : totals(static_cast<Accumulator*>(data)),
          squares(totals + fold.results()),
          shifts(squares + fold.results()) {}

    Accumulator* totals;
    Accumulator* squares;
    Accumulator* shifts;
  };

  static HWY_INLINE Accumulator combine(Accumulator a, Accumulator b) {
    if constexpr (kKind == ReduceKind::kMin) return scalar::minimum(a, b);
    if constexpr (kKind == ReduceKind::kMax) return scalar::maximum(a, b);
    return kKind == ReduceKind::kProduct ? scalar::mul(a, b) : scalar::add(a, b);
  }

  static HWY_INLINE Accumulator neutral(Accumulator member) {
    if constexpr (kSelects) return member;
    return kKind == ReduceKind::kProduct ? 1 : 0;
  }

  static HWY_INLINE void take(Accumulator value, Accumulator shift, Accumulator& total,
                              Accumulator& square) {
    if constexpr (kIsVariance) {
      value -= shift;
      square += value * value;
    }
    total = combine(total, value);
  }

  static void begin(void* data, const void* first, const Fold& fold) {
    const State state(data, fold);
    const std::int64_t columns = fold.result_columns();
    for (std::int64_t row = 0; row < fold.result_rows(); ++row) {
      const T* values = static_cast<const T*>(first) + row * fold.columns;
#pragma omp simd
      for (std::int64_t column = 0; column < columns; ++column) {
        const std::int64_t i = row * columns + column;
        state.shifts[i] = values[column];
        state.totals[i] = neutral(state.shifts[i]);
        state.squares[i] = 0;
      }
    }
  }

  static HWY_INLINE void fold_run(const T* values, std::int64_t count, Accumulator shift,
                                  Accumulator& HWY_RESTRICT total,
                                  Accumulator& HWY_RESTRICT square) {
    std::int64_t done = 0;
    if (count >= kChains) {
      std::array<Accumulator, kChains> totals;
      std::array<Accumulator, kChains> squares = {};
      totals.fill(neutral(shift));
      for (; done + kChains <= count; done += kChains) {
#pragma omp simd
        for (int i = 0; i < kChains; ++i) take(values[done + i], shift, totals[i], squares[i]);
      }
#pragma GCC unroll 5
      for (int half = kChains / 2; half > 0; half /= 2) {
        for (int i = 0; i < half; ++i) {
          totals[i] = combine(totals[i], totals[i + half]);
          if constexpr (kIsVariance) squares[i] += squares[i + half];
        }
      }
      total = combine(total, totals[0]);
      if constexpr (kIsVariance) square += squares[0];
    }
    for (; done < count; ++done) take(values[done], shift, total, square);
  }

  // Takes kRows rows of a tile into the totals of their columns, which start at `at`.
  template <int kRows>
  static HWY_INLINE void fold_rows(const T* values, std::int64_t columns, const State state,
                                   std::int64_t at) {
#pragma omp simd
    for (std::int64_t i = 0; i < columns; ++i) {
      Accumulator total = state.totals[at + i];
      Accumulator square = state.squares[at + i];
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        take(values[row * columns + i], state.shifts[at + i], total, square);
      }
      state.totals[at + i] = total;
      if constexpr (kIsVariance) state.squares[at + i] = square;
    }
  }

  static void add(void* data, const void* tile, const Fold& fold) {
    constexpr int kRowsAtOnce = 4;
    const State state(data, fold);
    const bool is_one_run = !fold.keeps_rows && !fold.keeps_columns;
    const std::int64_t rows = is_one_run ? 1 : fold.rows;
    const std::int64_t columns = is_one_run ? fold.rows * fold.columns : fold.columns;
    for (std::int64_t row = 0; row < rows; ++row) {
      const T* values = static_cast<const T*>(tile) + row * columns;
      const std::int64_t at = fold.keeps_rows ? row * fold.result_columns() : 0;
      if (!fold.keeps_columns) {
        fold_run(values, columns, state.shifts[at], state.totals[at], state.squares[at]);
      } else if (!fold.keeps_rows && row + kRowsAtOnce <= rows) {
        fold_rows<kRowsAtOnce>(values, columns, state, at);
        row += kRowsAtOnce - 1;
      } else {
        fold_rows<1>(values, columns, state, at);
      }
    }
  }

  static void merge(void* data, const void* other, const Fold& fold) {
    auto* totals = static_cast<Accumulator*>(data);
    const std::int64_t count = fold.results() * (kIsVariance ? 2 : 1);
    for (std::int64_t i = 0; i < count; ++i) {
      totals[i] = combine(totals[i], static_cast<const Accumulator*>(other)[i]);
    }
  }

  static void finish(void* data, std::int64_t count, const Fold& fold) {
    if constexpr (kKind == ReduceKind::kMean || kIsVariance) {
      const State state(data, fold);
      for (std::int64_t i = 0, results = fold.results(); i < results; ++i) {
        const auto mean = scalar::div<Accumulator>(state.totals[i], count);
        state.totals[i] =
            kIsVariance ? scalar::relu<Accumulator>(state.squares[i] / count - mean * mean) : mean;
      }
    }
  }
};

template <class T>
Reducer reducer_of(ReduceKind kind) {
  switch (kind) {
    case ReduceKind::kSum:
      return Reduction<ReduceKind::kSum, T>::reducer();
    case ReduceKind::kMean:
      return Reduction<ReduceKind::kMean, T>::reducer();
    case ReduceKind::kProduct:
      return Reduction<ReduceKind::kProduct, T>::reducer();
    case ReduceKind::kMin:
      return Reduction<ReduceKind::kMin, T>::reducer();
    case ReduceKind::kMax:
      return Reduction<ReduceKind::kMax, T>::reducer();
    case ReduceKind::kVariance:
      if constexpr (std::is_floating_point_v<T>) {
        return Reduction<ReduceKind::kVariance, T>::reducer();
      }
  }
  internal_error("no such reduction");
}

}  // namespace

Reducer find_reducer(ReduceKind kind, ElementType type) {
  if (type == ElementType::kFloat64) return reducer_of<double>(kind);
  if (is_real(type)) return reducer_of<float>(kind);
  return is_signed_integer(type) ? reducer_of<std::int64_t>(kind) : reducer_of<std::uint64_t>(kind);
}

}  // namespace fuseline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fuseline::cpu {

HWY_EXPORT(find_reducer);

Reducer reducer_for(ReduceKind kind, ElementType type) {
  return HWY_DYNAMIC_DISPATCH(find_reducer)(kind, type);
}

}  // namespace fuseline::cpu
#endif
