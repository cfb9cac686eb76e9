// The projection kernel's float32 values on their way to and from float16; see ops/fused/scaled.h.
// A stored value has a scale for each slab of a row, and the operand of matmuls one for each row.
#pragma once

#include "backends/cuda/kernels/projection/slab.cuh"
#include "backends/cuda/kernels/scaling.cuh"

namespace fuseline::cuda::projection {

// The sign, the exponent and seven more bits of each.
FUSELINE_INLINE unsigned upper_halves(const float (&pair)[2]) {
  return __byte_perm(__float_as_uint(pair[0]), __float_as_uint(pair[1]), 0x7632);
}

FUSELINE_INLINE int2 unpack_exponents(unsigned both) {
  return {static_cast<int>(both & 0xFF), static_cast<int>(both >> 16)};
}

// The largest magnitudes that a lane has met in its two rows.
struct Peaks {
  float of_row[2] = {};

  template <class AnySlab>
  FUSELINE_INLINE void meet(const AnySlab& slab) {
#pragma unroll
    for (int i = 0; i < 16; ++i) of_row[row_of(i)] = fmaxf(of_row[row_of(i)], fabsf(slab[i]));
  }

  // The biased exponents of the peaks over the four lanes of these rows, one in each half.
  FUSELINE_INLINE unsigned packed_exponents() const {
    unsigned both = upper_halves(of_row);
    both = __vmaxu2(both, __shfl_xor_sync(~0U, both, 1));
    both = __vmaxu2(both, __shfl_xor_sync(~0U, both, 2));
    return both >> 7 & 0x00FF00FF;
  }
  FUSELINE_INLINE int2 exponents() const { return unpack_exponents(packed_exponents()); }
};

// A power of two for each of a lane's rows.
struct RowFactors {
  float of_row[2] = {1, 1};

  // With a direction of 1 they scale up, and with -1 back.
  template <int kLeast>
  FUSELINE_INLINE static RowFactors of(int2 exponents, int direction) {
    return {{scaling::power_of_two(direction * scaling::block_shift<kLeast>(exponents.x)),
             scaling::power_of_two(direction * scaling::block_shift<kLeast>(exponents.y))}};
  }

  template <class AnySlab>
  FUSELINE_INLINE Slab times(const AnySlab& slab) const {
    return make_slab([&](int i) { return slab[i] * of_row[row_of(i)]; });
  }
};

// The same in one register, for the whole of a tile's matmuls.
class HeldFactors {
 public:
  FUSELINE_INLINE void operator=(const RowFactors& factors) {
    both_ = upper_halves(factors.of_row);
  }

  // Most warps have nothing to do here after a LayerNorm.
  template <int kCount>
  FUSELINE_INLINE void apply_to(float (&sums)[kCount]) const {
    constexpr unsigned kOnes = 0x3F803F80;
    const unsigned both = ptx::opaque(both_);
    if (__all_sync(~0U, both == kOnes)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums[i] *= __uint_as_float(row_of(i) == 0 ? both << 16 : both & 0xFFFF0000);
    }
  }

 private:
  unsigned both_;
};

// Scales the chunks of an output, which has `kBlocks` slabs in all, and gathers their exponents.
template <int kLeast, int kBlocks, int kChunkSlabs>
class BlockScaler {
 public:
  // Returns a function like `slabs`.
  template <class Slabs>
  FUSELINE_INLINE auto scale(Slabs slabs) {
    Slab chunk[kChunkSlabs];
    unsigned peaks[kChunkSlabs];
    unsigned all = 0;
#pragma unroll
    for (int s = 0; s < kChunkSlabs; ++s) {
      const auto wide = slabs(s);
      chunk[s] = make_slab([&](int i) { return wide[i]; });
      Peaks own;
      own.meet(wide);
      peaks[s] = own.packed_exponents();
      all |= peaks[s] << s % 2 * 8;
      own_ = __byte_perm(own_, peaks[s], lane() % 2 == 0 ? 0x4321 : 0x6321);
    }
    // Planes leave a wide range unscaled, and nearly every chunk of theirs is within it.
    if (kLeast == scaling::kTopExponent || kChunkSlabs > 2 ||
        __any_sync(~0U, scaling::outliers<kLeast, scaling::kTopExponent>(all) != 0)) {
#pragma unroll
      for (int s = 0; s < kChunkSlabs; ++s) {
        chunk[s] = RowFactors::of<kLeast>(unpack_exponents(peaks[s]), 1).times(chunk[s]);
      }
    }
    return [=](int s) { return chunk[s]; };
  }

  // Comes after the chunk's own store, whose fence would otherwise wait for this one. Where it can,
  // it waits for a whole word, since L2 is slow to take parts of a sector.
  FUSELINE_INLINE void store(uint8_t* exponents, uint2 rows, const bool (&exists)[2],
                             int first_block) const {
    constexpr int kAtOnce = kBlocks % 4 == 0 ? 4 : kChunkSlabs;
    const int end = first_block + kChunkSlabs;
    const unsigned thread = thread_anew();
    const bool is_second = thread % 2 == 1;
    if (end % kAtOnce != 0 || thread % 4 >= 2 || !(is_second ? exists[1] : exists[0])) return;
    uint8_t* to = exponents + uint64_t{is_second ? rows.y : rows.x} * kBlocks + end - kAtOnce;
    if constexpr (kAtOnce == 4) {
      *reinterpret_cast<unsigned*>(to) = own_;
    } else {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) to[i] = own_ >> 8 * (4 - kAtOnce + i);
    }
  }

 private:
  // The last four exponents of one row: the first in even lanes, and the second in odd ones.
  unsigned own_ = 0;
};

// A source of slabs that were stored that way, at their true size.
template <int kLeast, int kSlabs, class Source>
struct Unscaled {
  const Source& source;
  scaling::RowExponents<kSlabs> exponents[2];

  FUSELINE_INLINE RowFactors factors(int s) const {
    return RowFactors::of<kLeast>({exponents[0][s], exponents[1][s]}, -1);
  }
  FUSELINE_INLINE Slab slab(int s) const { return factors(s).times(source.slab(s)); }
};

template <int kLeast, int kSlabs, class Source>
FUSELINE_INLINE auto unscale(const Source& source, const uint8_t* exponents, uint2 rows) {
  Unscaled<kLeast, kSlabs, Source> unscaled = {source};
  unscaled.exponents[0].load(exponents, rows.x);
  unscaled.exponents[1].load(exponents, rows.y);
  return unscaled;
}

// The exponents of the peaks of whole rows.
template <int kSlabs, class Source>
FUSELINE_INLINE int2 row_exponents(const Source& source) {
  Peaks peaks;
#pragma unroll(kRelief == 0 || kIsHeld<Source> ? kSlabs : kRoundedAtOnce)
  for (int s = 0; s < kSlabs; ++s) peaks.meet(source.slab(s));
  return peaks.exponents();
}

template <int kSlabs, int kLeast, class Source>
FUSELINE_INLINE int2 row_exponents(const Unscaled<kLeast, kSlabs, Source>& source) {
  return {source.exponents[0].highest_finite(), source.exponents[1].highest_finite()};
}

// Slab `s` of a source, times the scales of its rows.
template <class Source>
FUSELINE_INLINE Slab scale_slab(const Source& source, int s, const RowFactors& up) {
  return up.times(source.slab(s));
}

// A stored value stays in float16. It takes its factor in two steps, since float16 has too few
// powers of two for one.
template <int kLeast, int kSlabs, class Source>
FUSELINE_INLINE StoredSlab<Half> scale_slab(const Unscaled<kLeast, kSlabs, Source>& source, int s,
                                            const RowFactors& up) {
  StoredSlab<Half> slab = source.source.slab(s);
  const RowFactors down = source.factors(s);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float factor = down.of_row[row] * up.of_row[row];
    const float first = fmaxf(factor, 0x1p-14F);
    const float second = fminf(factor * 0x1p14F, 1);
#pragma unroll
    for (unsigned& word : slab.words[row]) {
      word = ptx::multiply_halves(ptx::multiply_halves(word, ptx::pack_half(first, first)),
                                  ptx::pack_half(second, second));
    }
  }
  return slab;
}

// One scale for each row of a chain's hidden values, which come a chunk at a time. A chunk that
// would overflow lowers it, so that its own peak has the exponent `kLeast`, and the sums follow.
template <int kLeast>
class RunningScale {
 public:
  template <template <class, int, int> class Operand, int kSlabs, class Slabs, int kCount>
  FUSELINE_INLINE void fill(Operand<Half, kSlabs, kSlabs>& hidden, Slabs slabs,
                            float (&sums)[kCount]) {
    const auto chunk = hold<kSlabs>(Computed{slabs});
    Peaks peaks;
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) peaks.meet(chunk.slab(s));
    const float highest = fmaxf(peaks.of_row[0] * up_.of_row[0], peaks.of_row[1] * up_.of_row[1]);
    if (__any_sync(~0U, highest >= 2 << scaling::kTopExponent)) {
      const int2 exponents = peaks.exponents();
      const float ratios[] = {lower(0, exponents.x), lower(1, exponents.y)};
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] *= ratios[row_of(i)];
    }
    hidden.fill([&](int s) { return up_.times(chunk.slab(s)); });
  }

  FUSELINE_INLINE RowFactors down() const {
    return {{scaling::power_of_two(-shift(0)), scaling::power_of_two(-shift(1))}};
  }

 private:
  FUSELINE_INLINE int shift(int row) const {
    return (__float_as_int(up_.of_row[row]) >> 23) - scaling::kBias;
  }

  // Returns the new scale over the old.
  FUSELINE_INLINE float lower(int row, int exponent) {
    const int old = shift(row);
    if (exponent + old <= scaling::kBias + scaling::kTopExponent) return 1;
    const int wanted = exponent == scaling::kInfinite ? 0 : scaling::kBias + kLeast - exponent;
    up_.of_row[row] = scaling::power_of_two(min(wanted, old));
    return scaling::power_of_two(max(shift(row) - old, -scaling::kBias));
  }

  RowFactors up_ = {
      {scaling::power_of_two(scaling::kMostShift), scaling::power_of_two(scaling::kMostShift)}};
};

// Scales the rows of a LayerNorm, and returns what undoes that. A row's root mean square stands in
// for its peak, which is at most 32 times as much and so still fits.
template <int kLeast, class Rows>
FUSELINE_INLINE RowFactors scale_normalized(Rows& rows) {
  static_assert(kLeast + 5 < scaling::kTopExponent);
  const auto exponent = [&](int row) {
    return ((__float_as_int(rows.mean_square(row)) >> 23 & 0xFF) + scaling::kBias) / 2;
  };
  const int2 exponents = {exponent(0), exponent(1)};
  rows.multiply_by(RowFactors::of<kLeast>(exponents, 1).of_row);
  return RowFactors::of<kLeast>(exponents, -1);
}

}  // namespace fuseline::cuda::projection
