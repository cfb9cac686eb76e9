// The projection kernel's values in registers, and their way to and from row-major memory.
//
// A slab is a warp's 16 rows by 32 channels, in wgmma's register layout. Lane 4g + q holds rows g
// and g + 8, and eight channels of each. Element i of its 16 is in row `row_of(i)` and is channel
// `place_of(i)` of those eight.
//
// Which eight channels those are is free, because the packed weights can be permuted to match. A
// lane takes them in runs of `kRun` neighbours, chosen so that a run is one 16-byte access.
//
// A source of slabs is anything with `slab(s)`, whose result gives element i by `[i]`.
#pragma once

#include "backends/cuda/kernels/approximate.cuh"
#include "backends/cuda/kernels/element.cuh"
#include "backends/cuda/kernels/relief.cuh"
#include "backends/cuda/kernels/warpgroup.cuh"

namespace fuseline::cuda::projection {

constexpr int kSlabChannels = 32;
constexpr int kWarpRows = 16;
constexpr int kTileRows = 64;

// Under a relief, a row that is not held is taken in loops, so many slabs at a time: for its
// statistics, and then for its operand. Each part waits for memory, so large ones are tried first.
// From 3 on nothing is held.
constexpr int kSweptAtOnce = kRelief == 2 ? 4 : kRelief == 4 ? 2 : 8;
constexpr int kRoundedAtOnce = kSweptAtOnce / 2;
constexpr bool kMayHold = kRelief < 3;

// What derives from this is worked out anew in each tile, and holds no register between them.
FUSELINE_INLINE unsigned thread_anew() { return ptx::opaque(threadIdx.x); }
FUSELINE_INLINE unsigned own_thread() { return kRelief < 2 ? threadIdx.x : thread_anew(); }
FUSELINE_INLINE int lane(unsigned thread = own_thread()) { return thread % 32; }
FUSELINE_INLINE int warp_in_group(unsigned thread = own_thread()) { return thread / 32 % 4; }
// Keeps the loads of an epilogue's next slab behind this one's.
FUSELINE_INLINE void end_slab() {
  if constexpr (kRelief > 1) __syncwarp();
}

FUSELINE_INLINE constexpr int row_of(int i) { return i / 2 % 2; }
FUSELINE_INLINE constexpr int place_of(int i) { return i / 4 * 2 + i % 2; }
FUSELINE_INLINE constexpr int element_at(int row, int place) {
  return place / 2 * 4 + row * 2 + place % 2;
}

template <int kRun>
FUSELINE_INLINE constexpr int channel_of(int quad_lane, int place) {
  return place / kRun * 4 * kRun + quad_lane * kRun + place % kRun;
}

struct Slab {
  float values[16];

  FUSELINE_INLINE float operator[](int i) const { return values[i]; }
};

template <class Element>
FUSELINE_INLINE Slab make_slab(Element element) {
  Slab slab;
#pragma unroll
  for (int i = 0; i < 16; ++i) slab.values[i] = element(i);
  return slab;
}

// A slab as it is stored: each row's eight channels in order.
template <class T>
struct StoredSlab {
  static constexpr int kRowWords = 2 * sizeof(T);
  unsigned words[2][kRowWords];

  FUSELINE_INLINE static StoredSlab of(const StoredSlab& stored) { return stored; }

  template <class AnySlab>
  FUSELINE_INLINE static StoredSlab of(const AnySlab& slab) {
    StoredSlab stored;
#pragma unroll
    for (int i = 0; i < 16; i += 4 / sizeof(T)) {
      unsigned& word = stored.words[row_of(i)][place_of(i) * sizeof(T) / 4];
      if constexpr (kIsSame<T, float>) word = __float_as_uint(slab[i]);
      if constexpr (kIsSame<T, Half>) word = ptx::pack_half(slab[i], slab[i + 1]);
      if constexpr (kIsSame<T, BFloat16>) word = ptx::pack_bfloat16(slab[i], slab[i + 1]);
    }
    return stored;
  }

  FUSELINE_INLINE float operator[](int i) const {
    const unsigned word = words[row_of(i)][place_of(i) * sizeof(T) / 4];
    if constexpr (kIsSame<T, Half>) {
      return i % 2 == 0 ? ptx::unpack_half(word).x : ptx::unpack_half(word).y;
    } else if constexpr (kIsSame<T, BFloat16>) {
      return __uint_as_float(i % 2 == 0 ? word << 16 : word & 0xFFFF0000);
    } else {
      return __uint_as_float(word);
    }
  }
};

// A lane's two rows of a row-major tensor of `kWidth` channels, from some channel on.
template <class T, int kRun, int kWidth>
class RowMajor {
 public:
  FUSELINE_INLINE RowMajor(T* data, uint2 rows, int first_channel)
      : rows_{data + uint64_t{rows.x} * kWidth + first_channel + lane() % 4 * kRun,
              data + uint64_t{rows.y} * kWidth + first_channel + lane() % 4 * kRun} {}

  FUSELINE_INLINE StoredSlab<T> slab(int s) const {
    StoredSlab<T> stored;
#pragma unroll
    for (int run = 0; run < 16 / kRun; ++run) {
      ptx::load_words<kRunWords>(&stored.words[run % 2][run / 2 * kRunWords], address(s, run));
    }
    return stored;
  }

  // Stores `kSlabs` slabs, leaving out the rows that do not exist.
  template <int kSlabs, class Slabs>
  FUSELINE_INLINE void store(const bool (&exists)[2], Slabs slabs) const {
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      const auto stored = StoredSlab<T>::of(slabs(s));
#pragma unroll
      for (int run = 0; run < 16 / kRun; ++run) {
        const unsigned* words = &stored.words[run % 2][run / 2 * kRunWords];
        if (exists[run % 2]) ptx::store_words<kRunWords>(address(s, run), words);
      }
      end_slab();
    }
  }

  // Runs alternate between the two rows.
  FUSELINE_INLINE T* address(int s, int run) const {
    return rows_[run % 2] + s * kSlabChannels + run / 2 * 4 * kRun;
  }

 private:
  static constexpr int kRunWords = kRun * sizeof(T) / 4;

  T* rows_[2];
};

// A source in registers, which only constants can index.
template <class Stored, int kSlabs>
struct Held {
  Stored slabs[kSlabs];

  FUSELINE_INLINE const Stored& slab(int s) const { return slabs[s]; }
};

template <class Source>
constexpr bool kIsHeld = false;
template <class Stored, int kSlabs>
constexpr bool kIsHeld<Held<Stored, kSlabs>> = true;

// The first `kSlabs` slabs of a source, read at once.
template <int kSlabs, class Source>
FUSELINE_INLINE auto hold(const Source& source) {
  Held<decltype(source.slab(0)), kSlabs> held;
#pragma unroll
  for (int s = 0; s < kSlabs; ++s) held.slabs[s] = source.slab(s);
  return held;
}

// The same, unless a relief has each slab read whenever it is asked for.
template <int kSlabs, class Source>
FUSELINE_INLINE auto hold_if_roomy(const Source& source) {
  if constexpr (kMayHold) {
    return hold<kSlabs>(source);
  } else {
    return source;
  }
}

// A source that computes each slab whenever it is asked for.
template <class Slabs>
struct Computed {
  Slabs slabs;

  FUSELINE_INLINE auto slab(int s) const { return slabs(s); }
};

// A number for each channel, packed so that a lane's eight lie together.
struct Channels {
  const float* data;

  // The last relief reads each when it is used, which leaves room for an exact division's call.
  struct UnreadSlab {
    const float* mine;

    FUSELINE_INLINE float operator[](int i) const { return mine[place_of(i)]; }
  };

  FUSELINE_INLINE auto slab(int s) const {
    const float* mine = data + s * kSlabChannels + lane() % 4 * 8;
    if constexpr (kRelief == 4) {
      return UnreadSlab{mine};
    } else {
      const float4 low = reinterpret_cast<const float4*>(mine)[0];
      const float4 high = reinterpret_cast<const float4*>(mine)[1];
      const float places[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      return make_slab([&](int i) { return places[place_of(i)]; });
    }
  }
};

// The same with a copy for each of a lane's rows, so that loads can fill a matmul's sums directly.
struct Biases {
  const float* mine;

  FUSELINE_INLINE Biases from(int channel) const { return {mine + 2 * channel}; }
  FUSELINE_INLINE Slab slab(int s) const {
    const auto* first = reinterpret_cast<const float4*>(mine + 2 * s * kSlabChannels);
    const float4 fours[] = {first[0], first[4], first[8], first[12]};
    return make_slab([&](int i) { return (&fours[i / 4].x)[i % 4]; });
  }
};

struct Zeros {
  FUSELINE_INLINE Slab slab(int /*s*/) const { return {}; }
};

// The rows of a source, normalised and times a factor. The variance is taken about the mean, in a
// second sweep, so a large mean costs no accuracy. A source that is not held is read three times.
template <int kSlabs, bool kCentered, class Source>
class Normalized {
 public:
  FUSELINE_INLINE Normalized(const Source& source, float epsilon, float factor) : source_(source) {
    if constexpr (kCentered) row_means(mean_, [](float x, int /*row*/) { return x; });
    row_means(variance_, [&](float x, int row) { return (x - mean_[row]) * (x - mean_[row]); });
    for (int row = 0; row < 2; ++row) scale_[row] = rsqrtf(variance_[row] + epsilon) * factor;
  }

  // Of a row as it is given. It is too high, but never too low, where the squares underflow.
  FUSELINE_INLINE float mean_square(int row) const {
    return fmaxf(variance_[row], 0x1p-140F) * scale_[row] * scale_[row];
  }
  FUSELINE_INLINE void multiply_by(const float (&factors)[2]) {
    for (int row = 0; row < 2; ++row) scale_[row] *= factors[row];
  }

  FUSELINE_INLINE Slab slab(int s) const {
    const auto x = source_.slab(s);
    return make_slab([&](int i) { return (x[i] - mean_[row_of(i)]) * scale_[row_of(i)]; });
  }

 private:
  template <class Term>
  FUSELINE_INLINE void row_means(float (&means)[2], Term term) const {
    float sums[4] = {};  // Two for each row, to shorten the chain of additions.
#pragma unroll(kIsHeld<Source> ? kSlabs : kSweptAtOnce)
    for (int s = 0; s < kSlabs; ++s) {
      const auto x = source_.slab(s);
#pragma unroll
      for (int i = 0; i < 16; ++i) sums[i % 4] += term(x[i], row_of(i));
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float sum = sums[2 * row] + sums[2 * row + 1];
      sum += __shfl_xor_sync(~0U, sum, 1);
      sum += __shfl_xor_sync(~0U, sum, 2);
      means[row] = sum * (1.0F / (kSlabs * kSlabChannels));
    }
  }

  const Source& source_;
  float mean_[2] = {};
  float variance_[2];
  float scale_[2];
};

template <int kSlabs, bool kCentered, class Source>
constexpr bool kIsHeld<Normalized<kSlabs, kCentered, Source>> = kIsHeld<Source>;

template <int kSlabs, bool kCentered, class Source>
FUSELINE_INLINE auto normalize(const Source& source, float epsilon, float factor) {
  return Normalized<kSlabs, kCentered, Source>(source, epsilon, factor);
}

}  // namespace fuseline::cuda::projection
