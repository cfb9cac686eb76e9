// What follows the library's product in a ScaledContract; see ops/fused/scaled.h.
//
// Tiles.  A block judges 16 lines of one side by their exponents, and nearly always ends at a first
//         look, which finds no faint or loud row. If any line is odd, it sums those with every line
//         of the other side, in TF32 from the true values. Where two odd lines meet, both of their
//         blocks store the same numbers.
// Warps.  Each of the 16 gives the verdict on one line, between two barriers. Each then takes 16
//         lines of the other side by 32 channels at a time, straight from global memory.
//
// Left open: kBlocks, of a row, and the constants of ScaledContract.
#pragma once

#include "backends/cuda/kernels/scaling.cuh"

namespace fuseline::cuda::repair {

constexpr int kLines = 16;
constexpr int kBlockChannels = 32;
constexpr int kChannelsAtOnce = 4;

// Of a line, a term and a matrix of the batch.
struct Strides {
  int64_t line;
  int64_t k;
  int64_t batch;
};

struct SideSizes {
  int64_t lines;
  int64_t length;
  Strides planes;
  int64_t channel_stride;
  Strides rows;  // Of the exponents.
  int64_t sum_stride;
  int64_t unit_stride;
};

struct Sizes {
  SideSizes sides[2];
  int64_t sum_batch_stride;
  int64_t sum_channel_stride;
};

struct Tensors {
  struct OfSide {
    const Half* planes;
    const uint8_t* exponents;
    bool* is_odd;
  } sides[2];
  Half* sums;
  float* units;
};

struct Side {
  const Tensors::OfSide& tensors;
  const SideSizes& sizes;

  __device__ bool has(int line, int k) const { return line < sizes.lines && k < sizes.length; }
  __device__ int64_t row(int batch, int line, int k) const {
    return batch * sizes.rows.batch + line * sizes.rows.line + k * sizes.rows.k;
  }
  // Zeros for a row that does not exist.
  __device__ scaling::RowExponents<kBlocks> exponents_of(int batch, int line, int k) const {
    scaling::RowExponents<kBlocks> all;
    if (has(line, k)) all.load(tensors.exponents, row(batch, line, k));
    return all;
  }
};

// Some rows of a line, summed up.
struct Evidence {
  int overflows = 0;
  int energy = 0;     // In units of 4^(kTypicalExponent + 1), without the rows that are under it.
  int faintness = 0;  // Positive if too many rows are faint.

  __device__ __forceinline__ void add(const scaling::RowExponents<kBlocks>& row) {
    const int highest = row.highest_finite() - scaling::kBias;
    unsigned lowest = ~0U;  // Less one, so that blocks of zeros wrap round and do not count.
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) lowest = min(lowest, row[block] - 1U);
    overflows |= highest > scaling::kTopExponent;
    if (highest >= kTypicalExponent) {
      energy += 1 << 2 * (min(highest, scaling::kTopExponent) - kTypicalExponent);
    }
    faintness += (lowest < scaling::kBias + kFaintExponent - 1 ? kRowsPerFaintRow : 0) -
                 (lowest != ~0U ? 1 : 0);
  }
};

// The rows of one of the block's lines that a thread reads. Neighbours read neighbouring rows.
class Share {
 public:
  __device__ Share(const Side& side, int batch, int first_line)
      : line(side.sizes.rows.k == 1 ? threadIdx.x / kWarpThreads : threadIdx.x % kLines),
        first(side.sizes.rows.k == 1 ? threadIdx.x % kWarpThreads : threadIdx.x / kLines),
        exponents_(side.tensors.exponents + side.row(batch, first_line + line, first) * kBlocks),
        step_(side.sizes.rows.k * kWarpThreads),
        count_(first_line + line < side.sizes.lines
                   ? (side.sizes.length - first + kWarpThreads - 1) / kWarpThreads
                   : 0) {}

  // Also visits some rows of zeros.
  template <int kInFlight, class Visit>
  __device__ __forceinline__ void for_each_row(Visit visit) const {
#pragma unroll 1
    for (int done = 0; done < count_; done += kInFlight) {
      scaling::RowExponents<kBlocks> rows[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (done + i < count_) rows[i].load(exponents_, uint64_t{step_} * unsigned(done + i));
      }
#pragma unroll
      for (const auto& row : rows) visit(row);
    }
  }

  const int line;
  const int first;

 private:
  const uint8_t* exponents_;
  unsigned step_;
  int count_;
};

// Returns a bit for each odd line of the block's.
__device__ __forceinline__ unsigned judge(const Side& side, int batch, int first_line) {
  __shared__ Evidence evidence[kLines][kWarpThreads];
  __shared__ unsigned odd_lines;
  const Share share(side, batch, first_line);
  if (threadIdx.x == 0) odd_lines = 0;
  unsigned outliers = 0;
  share.for_each_row<16>([&](const auto& row) {
    for (const unsigned word : row.words) {
      outliers |= scaling::outliers<kFaintExponent, kLoudExponent - 1>(word);
    }
  });
  if (__syncthreads_or(outliers != 0) == 0) return 0;

  Evidence own;
  share.for_each_row<4>([&](const auto& row) { own.add(row); });
  evidence[share.line][share.first] = own;
  __syncthreads();

  const int judged = threadIdx.x / kWarpThreads;
  own = evidence[judged][threadIdx.x % kWarpThreads];
  const int64_t most_energy = side.sizes.length << 2 * (kLoudExponent - kTypicalExponent - 1);
  const bool is_odd = (__reduce_or_sync(kWholeWarp, own.overflows) != 0) |
                      (__reduce_add_sync(kWholeWarp, own.energy) > most_energy) |
                      (__reduce_add_sync(kWholeWarp, own.faintness) > 0);
  if (threadIdx.x % kWarpThreads == 0 && is_odd) atomicOr(&odd_lines, 1U << judged);
  __syncthreads();
  return odd_lines;
}

// 16 lines of a side, as mma takes them 8 terms at a time. Values are over 2^kTypicalExponent.
struct Lines {
  const Side& side;
  int batch;
  int first;

  __device__ int line_of(int word) const {
    return first + ptx::opaque(threadIdx.x) % 32 / 4 + word % 2 * 8;
  }
  __device__ static int k_of(int word, int start) {
    return start + ptx::opaque(threadIdx.x) % 4 + word / 2 * 4;
  }

  __device__ void load_bounds(int start, float (&words)[1][4]) const {
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const int highest = side.exponents_of(batch, line_of(w), k_of(w, start)).highest_finite();
      words[0][w] = __int_as_float(highest << 23) * scaling::power_of_two(1 - kTypicalExponent);
    }
  }

  // The planes are padded to whole fragments, with zeros.
  __device__ void load_values(int start, int channel, float (&words)[kChannelsAtOnce][4]) const {
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const int line = line_of(w);
      const int k = k_of(w, start);
      const int exponent =
          side.has(line, k)
              ? side.tensors
                    .exponents[side.row(batch, line, k) * kBlocks + channel / kBlockChannels]
              : 0;
      const float factor =
          scaling::power_of_two(-scaling::block_shift<kLeastExponent>(exponent) - kTypicalExponent);
      const Strides& strides = side.sizes.planes;
      const Half* from =
          side.tensors.planes + batch * strides.batch + line * strides.line + k * strides.k;
#pragma unroll
      for (int c = 0; c < kChannelsAtOnce; ++c) {
        words[c][w] = widen(from[(channel + c) * side.sizes.channel_stride]) * factor;
      }
    }
  }
};

// `load(lines, start, words)` gives kCount fragments, which are exact in TF32.
template <int kCount, class Load>
__device__ __forceinline__ void multiply(const Lines& own, const Lines& others, Load load,
                                         float (&sums)[kCount][2][4]) {
#pragma unroll 1
  for (int start = 0; start < own.side.sizes.length; start += 8) {
    float a[kCount][4];
    float b[kCount][4];
    load(own, start, a);
    load(others, start, b);
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const float* left = a[i / 2];
      const unsigned right[] = {__float_as_uint(b[i / 2][i % 2]),
                                __float_as_uint(b[i / 2][i % 2 + 2])};
      ptx::warp_mma_tf32(sums[i / 2][i % 2],
                         {__float_as_uint(left[0]), __float_as_uint(left[1]),
                          __float_as_uint(left[2]), __float_as_uint(left[3])},
                         right);
    }
  }
}

__device__ __forceinline__ void sum_again(const Lines& own, unsigned odd_lines, const Lines& others,
                                          int block, Half* sums, float* units, const Sizes& sizes) {
  const SideSizes& mine = own.side.sizes;
  const SideSizes& theirs = others.side.sizes;
  // Calls `visit(i, line, other)` for each of the lane's 8 sums that is wanted.
  const auto for_each_pair = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int line = own.line_of(i / 2);
      const int other = others.first + i / 4 * 8 + ptx::opaque(threadIdx.x) % 4 * 2 + i % 2;
      if ((odd_lines >> (line - own.first) & 1) != 0 && other < theirs.lines) visit(i, line, other);
    }
  };

  float bounds[1][2][4] = {};
  multiply(
      own, others, [](const Lines& lines, int start, auto& to) { lines.load_bounds(start, to); },
      bounds);
  const auto unit = [&](int i) {
    return fmaxf(bounds[0][i / 4][i % 4] * scaling::power_of_two(-scaling::kTopExponent - 1),
                 scaling::power_of_two(-126));
  };
  units += own.batch * mine.lines * theirs.lines;
  for_each_pair([&](int i, int line, int other) {
    if (block == 0) units[line * mine.unit_stride + other * theirs.unit_stride] = unit(i);
  });

#pragma unroll 1
  for (int first = 0; first < kBlockChannels; first += kChannelsAtOnce) {
    const int channel = block * kBlockChannels + first;
    float totals[kChannelsAtOnce][2][4] = {};
    multiply(
        own, others,
        [&](const Lines& lines, int start, auto& to) { lines.load_values(start, channel, to); },
        totals);
    for_each_pair([&](int i, int line, int other) {
      Half* to = sums + own.batch * sizes.sum_batch_stride + line * mine.sum_stride +
                 other * theirs.sum_stride;
#pragma unroll
      for (int c = 0; c < kChannelsAtOnce; ++c) {
        to[(channel + c) * sizes.sum_channel_stride] =
            narrow<Half>(totals[c][i / 4][i % 4] / unit(i));
      }
    });
  }
}

extern "C" __global__ void __launch_bounds__(kLines* kWarpThreads)
    repair_sums(const __grid_constant__ Tensors tensors, const __grid_constant__ Sizes sizes) {
  take_turn();
  const unsigned lhs_groups = (sizes.sides[0].lines + kLines - 1) / kLines;
  const unsigned groups = lhs_groups + (sizes.sides[1].lines + kLines - 1) / kLines;
  const unsigned group = blockIdx.x % groups;
  const int batch = blockIdx.x / groups;
  const int index = group < lhs_groups ? 0 : 1;
  const Side own = {tensors.sides[index], sizes.sides[index]};
  const int first_line = kLines * (group - index * lhs_groups);
  const unsigned odd_lines = judge(own, batch, first_line);
  if (const int line = first_line + threadIdx.x; threadIdx.x < kLines && line < own.sizes.lines) {
    own.tensors.is_odd[batch * own.sizes.lines + line] = odd_lines >> threadIdx.x & 1;
  }
  if (odd_lines == 0) return;

  const Side other = {tensors.sides[1 - index], sizes.sides[1 - index]};
  for (int task = threadIdx.x / kWarpThreads; task / kBlocks * kLines < other.sizes.lines;
       task += kLines) {
    sum_again({own, batch, first_line}, odd_lines, {other, batch, task / kBlocks * kLines},
              task % kBlocks, tensors.sums, tensors.units, sizes);
  }
}

}  // namespace fuseline::cuda::repair
