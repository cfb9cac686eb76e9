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

// The largest magnitudes that a lane has met in its two rows.
struct Peaks {
  float of_row[2] = {};

  template <class AnySlab>
  FUSELINE_INLINE void meet(const AnySlab& slab) {
#pragma unroll
    for (int i = 0; i < 16; ++i) of_row[row_of(i)] = fmaxf(of_row[row_of(i)], fabsf(slab[i]));
  }

  // The biased exponents of the peaks over the four lanes of these rows.
  FUSELINE_INLINE int2 exponents() const {
    unsigned both = upper_halves(of_row);
    both = __vmaxu2(both, __shfl_xor_sync(~0U, both, 1));
    both = __vmaxu2(both, __shfl_xor_sync(~0U, both, 2));
    return {static_cast<int>(both >> 7 & 0xFF), static_cast<int>(both >> 23)};
  }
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

// Scales the one or two slabs of a chunk of an output, which has `kBlocks` slabs in all, and
// gathers their exponents.
template <int kLeast, int kBlocks, int kChunkSlabs>
class BlockScaler {
 public:
  template <class AnySlab>
  FUSELINE_INLINE Slab scale(const AnySlab& slab, int s) {
    Peaks peaks;
    peaks.meet(slab);
    const int2 exponents = peaks.exponents();
    of_rows_ |= (exponents.x | exponents.y << 16) << 8 * s;
    return RowFactors::of<kLeast>(exponents, 1).times(slab);
  }

  // Comes after the chunk's own store, whose fence would otherwise wait for this one.
  FUSELINE_INLINE void store(uint8_t* exponents, uint2 rows, const bool (&exists)[2],
                             int first_block) const {
    const unsigned thread = thread_anew();
    const bool is_second = thread % 2 == 1;
    if (thread % 4 >= 2 || !(is_second ? exists[1] : exists[0])) return;
    uint8_t* to = exponents + uint64_t{is_second ? rows.y : rows.x} * kBlocks + first_block;
    const unsigned own = is_second ? of_rows_ >> 16 : of_rows_;
    if constexpr (kChunkSlabs == 2) {
      *reinterpret_cast<uint16_t*>(to) = own;
    } else {
      *to = own;
    }
  }

 private:
  unsigned of_rows_ = 0;  // A byte for each slab, in one half for each of the lane's rows.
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
#pragma unroll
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
