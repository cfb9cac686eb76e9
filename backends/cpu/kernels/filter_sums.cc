#include "backends/cpu/kernels/filter_sums.h"

#include <algorithm>
#include <array>

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/filter_sums.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/cpu/kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fuseline::cpu::HWY_NAMESPACE {
namespace {

// The vectors of places whose sums stay in registers: AVX2 has 16, AVX-512 and NEON have 32.
constexpr int widest_strip(int block) { return block == 1 ? 8 : HWY_TARGET == HWY_AVX2 ? 3 : 4; }

// Where a block finds the input of its strip.
enum class Source : std::uint8_t { kInput, kInputToCopy, kCopy };

// Or the compiler works out each address from it apart, and keeps those of all rows on the stack.
template <class T>
HWY_INLINE void keep_in_register(T*& pointer) {
  asm("" : "+r"(pointer));
}

// The last vector of all overlaps the one before it, and so starts at `last`.
template <int kBlock, int kVectors, Source kSource>
HWY_INLINE void sum_block(const FilterSums& work, std::int64_t filter, std::int64_t place,
                          std::int64_t last, bool is_bounded, Floats* copy) {
  const auto start = [last](int v) { return v == kVectors - 1 ? last : std::int64_t{v} * kLanes; };
  Floats sums[kBlock * kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < kBlock * kVectors; ++i) sums[i] = splat(0);
  const float* input = work.input + place;
  const float* weights = work.filters + filter * work.terms;
  const std::int32_t* const end = work.offsets + work.terms;
#pragma GCC unroll 2
  for (const std::int32_t* offset = work.offsets; offset != end; ++offset) {
    const float* term = input + *offset;
    if constexpr (kSource != Source::kCopy) keep_in_register(term);
    Floats values[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      values[v] = kSource == Source::kCopy ? copy[v] : load(term + start(v));
    }
    if constexpr (kSource == Source::kInputToCopy) {
      for (int v = 0; v < kVectors; ++v) copy[v] = values[v];
    }
    if constexpr (kSource != Source::kInput) copy += kVectors;
#pragma GCC unroll 4
    for (int f = 0; f < kBlock; ++f) {
      const Floats weight = splat(*weights++);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        Floats& sum = sums[f * kVectors + v];
        sum = hn::MulAdd(weight, values[v], sum);
      }
    }
  }

  const std::int64_t stride = work.sums_stride;
  const float* const bias = work.bias;
  const Floats lowest = splat(work.bounds.lowest);
  const Floats highest = splat(work.bounds.highest);
  float* row = work.sums + filter * stride + place;
#pragma GCC unroll 4
  for (int f = 0; f < kBlock; ++f, row += stride) {
    keep_in_register(row);
    Floats* line = sums + std::ptrdiff_t{f} * kVectors;
    if (bias != nullptr) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) line[v] += splat(bias[filter + f]);
    } else {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) line[v] += load(row + start(v));
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      store(is_bounded ? bounded(line[v], lowest, highest) : line[v], row + start(v));
    }
  }
}

// Every block of filters passes over a strip while its input is in the first-level cache.
template <int kBlock, int kVectors>
void sum_strips(const FilterSums& work, std::int64_t begin, std::int64_t end) {
  constexpr std::int64_t kWidth = std::int64_t{kVectors} * kLanes;
  const std::int64_t filters = work.blocks * kBlock;
  const bool is_bounded = work.bounds != Bounds();
  Floats copy[kMostScatteredTerms * kVectors];
  for (std::int64_t place = begin; place < end; place += kWidth) {
    const std::int64_t last = std::min(kWidth, work.places - place) - kLanes;
    for (std::int64_t filter = 0; filter < filters; filter += kBlock) {
      for (Prefetch& memory : work.upcoming) memory.advance();
      if (!work.is_scattered) {
        sum_block<kBlock, kVectors, Source::kInput>(work, filter, place, last, is_bounded, copy);
      } else if (filter == 0) {
        sum_block<kBlock, kVectors, Source::kInputToCopy>(work, filter, place, last, is_bounded,
                                                          copy);
      } else {
        sum_block<kBlock, kVectors, Source::kCopy>(work, filter, place, last, is_bounded, copy);
      }
    }
  }
}

template <int kBlock, int... kIndex>
void sum_in_strips(const FilterSums& work, std::integer_sequence<int, kIndex...> /*indices*/) {
  static constexpr std::array kStrips = {&sum_strips<kBlock, kIndex + 1>...};
  constexpr std::int64_t kWidest = sizeof...(kIndex);
  const std::int64_t vectors = (work.places + kLanes - 1) / kLanes;
  // The last two strips share their vectors evenly. A thin one could not hide latencies, and one of
  // a single vector would add twice where it overlaps.
  std::int64_t done = vectors / kWidest * kWidest;
  if (done > 0 && done < vectors) done -= kWidest;
  if (done > 0) kStrips.back()(work, 0, done * kLanes);
  while (done < vectors) {
    const std::int64_t left = vectors - done;
    const std::int64_t width = left <= kWidest ? left : (left + 1) / 2;
    kStrips[width - 1](work, done * kLanes, (done + width) * kLanes);
    done += width;
  }
}

}  // namespace

std::int64_t strip_places(std::int64_t block) {
  return std::int64_t{widest_strip(static_cast<int>(block))} * kLanes;
}

void sum_any_filters(const FilterSums& work) {
  if (work.block == 1) {
    sum_in_strips<1>(work, std::make_integer_sequence<int, widest_strip(1)>());
  } else {
    sum_in_strips<kFilterBlock>(work,
                                std::make_integer_sequence<int, widest_strip(kFilterBlock)>());
  }
}

}  // namespace fuseline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fuseline::cpu {

HWY_EXPORT(strip_places);
HWY_EXPORT(sum_any_filters);

std::int64_t count_steps(std::int64_t filters, std::int64_t block, std::int64_t places) {
  return ((filters - 1) / block + 1) *
         ((places - 1) / HWY_DYNAMIC_DISPATCH(strip_places)(block) + 1);
}

void sum_filters(const FilterSums& work) { HWY_DYNAMIC_DISPATCH(sum_any_filters)(work); }

}  // namespace fuseline::cpu
#endif
