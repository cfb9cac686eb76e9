// A matmul of int8 with int32 sums, on the tensor cores, under any strides.
//
// Tiles.     A block takes 128 x 128 results of one matrix, and a part of the depth in steps of 64.
//            Parts are added atomically, which for integers gives the same sum in any order.
// Warps.     Eight, with 64 x 32 results each. All fetch the next step while they multiply.
// Barriers.  Two a step, around the stores to shared memory.
#pragma once

namespace fuseline::cuda {

constexpr int kTileSide = 128;
constexpr int kStepWords = 16;
constexpr int kStepDepth = 4 * kStepWords;
constexpr int kTileThreads = 256;

// The lines are the left operand's rows, or the right one's columns.
struct ByteLines {
  int64_t count;
  int64_t stride;
  int64_t depth_stride;
  int64_t batch_stride;
  int64_t result_stride;
};

struct ByteMatmul {
  ByteLines rows;
  ByteLines columns;
  int64_t depth;
  int64_t part_depth;
  int64_t result_batch_stride;
};

using ByteTile = unsigned[kTileSide][kStepWords + 4];  // Padded against bank conflicts.

// One operand's step, on its way to shared memory in patches of 4 lines by 4 terms.
class ByteFetcher {
 public:
  __device__ ByteFetcher(const uint8_t* matrix, const ByteLines& lines, int64_t first_line)
      : start_(matrix + first_line * lines.stride),
        lines_(min(lines.count - first_line, int64_t{kTileSide})),
        is_transposed_(lines.depth_stride != 1),
        stride_(is_transposed_ ? lines.depth_stride : lines.stride),
        byte_stride_(is_transposed_ ? lines.stride : 1),
        is_aligned_(byte_stride_ == 1 && (reinterpret_cast<int64_t>(start_) | stride_) % 4 == 0) {}

  __device__ __forceinline__ void fetch(int64_t first_term, int64_t end) {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const int line = line_of(patch);
      const int64_t term = first_term + 4 * word_of(patch);
      const int terms = max(min(end - term, int64_t{4}), int64_t{0});
      const int words = is_transposed_ ? terms : lines_ - line;
      const int bytes = is_transposed_ ? lines_ - line : terms;
      const uint8_t* from =
          start_ + (is_transposed_ ? term * stride_ + line * byte_stride_ : line * stride_ + term);
      if (is_aligned_ && min(words, bytes) >= 4) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          words_[patch][i] = *reinterpret_cast<const unsigned*>(from + i * stride_);
        }
        continue;
      }
#pragma unroll
      for (unsigned& word : words_[patch]) word = 0;
      // Unrolled, its offsets would take the registers that a second block needs.
#pragma unroll 1
      for (int j = 0; j < min(bytes, 4) && words > 0; ++j, from += byte_stride_) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (i < words) words_[patch][i] |= unsigned{from[i * stride_]} << 8 * j;
        }
      }
    }
  }

  __device__ __forceinline__ void store(ByteTile& tile) const {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const unsigned (&w)[4] = words_[patch];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned pair = 0x40 + 0x11 * i;  // Byte i of each of two words.
        tile[line_of(patch) + i][word_of(patch)] =
            is_transposed_
                ? __byte_perm(__byte_perm(w[0], w[1], pair), __byte_perm(w[2], w[3], pair), 0x5410)
                : w[i];
      }
    }
  }

 private:
  static constexpr int kPatches = kTileSide * kStepWords / 4 / kTileThreads;

  // Either way, a warp reads whole sectors.
  __device__ __forceinline__ int line_of(int patch) const {
    const int index = threadIdx.x + patch * kTileThreads;
    return 4 * (is_transposed_ ? index / 4 % 8 + index / 128 * 8 : index / kStepWords);
  }
  __device__ __forceinline__ int word_of(int patch) const {
    const int index = threadIdx.x + patch * kTileThreads;
    return is_transposed_ ? index % 4 + index / 32 % 4 * 4 : index % kStepWords;
  }

  const uint8_t* start_;
  int lines_;
  bool is_transposed_;  // If so a fetched word holds one term of four lines.
  int64_t stride_;      // Between the words of a patch.
  int64_t byte_stride_;
  bool is_aligned_;
  unsigned words_[kPatches][4];
};

// The grid is [tiles of all matrices, parts]. If there are several parts, `result` starts as zeros.
extern "C" __global__ void __launch_bounds__(kTileThreads, 2)
    byte_matmul(const uint8_t* lhs, const uint8_t* rhs, int* result,
                const __grid_constant__ ByteMatmul p) {
  __shared__ ByteTile left;
  __shared__ ByteTile right;
  const unsigned across = (p.columns.count + kTileSide - 1) / kTileSide;
  const unsigned down = (p.rows.count + kTileSide - 1) / kTileSide;
  const int64_t first_column = int64_t{blockIdx.x % across} * kTileSide;
  const int64_t first_row = int64_t{blockIdx.x / across % down} * kTileSide;
  const int64_t matrix = blockIdx.x / across / down;
  ByteFetcher rows(lhs + matrix * p.rows.batch_stride, p.rows, first_row);
  ByteFetcher columns(rhs + matrix * p.columns.batch_stride, p.columns, first_column);
  const int64_t first_term = blockIdx.y * p.part_depth;
  const int64_t end = min(first_term + p.part_depth, p.depth);
  const int warp = threadIdx.x / kWarpThreads;
  const int group = threadIdx.x % kWarpThreads / 4;
  const int member = threadIdx.x % 4;
  const int warp_row = warp / 4 * 64;
  const int warp_column = warp % 4 * 32;
  const bool has_results =
      first_row + warp_row < p.rows.count && first_column + warp_column < p.columns.count;
  take_turn();

  int sums[4][4][4] = {};
#pragma unroll 1
  for (int64_t term = first_term - kStepDepth; term < end; term += kStepDepth) {
    const bool has_step = term >= first_term;
    if (has_step) {
      __syncthreads();
      rows.store(left);
      columns.store(right);
      __syncthreads();
    }
    if (term + kStepDepth < end) {
      rows.fetch(term + kStepDepth, end);
      columns.fetch(term + kStepDepth, end);
    }
    if (!has_step || !has_results) continue;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int word = 8 * half + member;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = warp_row + 16 * i + group;
        const uint4 a = {left[row][word], left[row + 8][word], left[row][word + 4],
                         left[row + 8][word + 4]};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int column = warp_column + 8 * j + group;
          const unsigned b[2] = {right[column][word], right[column][word + 4]};
          ptx::warp_mma_int8(sums[i][j], a, b);
        }
      }
    }
  }

  if (!has_results) return;
  result += matrix * p.result_batch_stride;
#pragma unroll
  for (int place = 0; place < 64; ++place) {
    const int i = place / 16;
    const int j = place / 4 % 4;
    const int64_t row = first_row + warp_row + 16 * i + group + place / 2 % 2 * 8;
    const int64_t column = first_column + warp_column + 8 * j + 2 * member + place % 2;
    if (row >= p.rows.count || column >= p.columns.count) continue;
    int* to = result + row * p.rows.result_stride + column * p.columns.result_stride;
    if (gridDim.y == 1) {
      *to = sums[i][j][place % 4];
    } else {
      atomicAdd(to, sums[i][j][place % 4]);
    }
  }
}

}  // namespace fuseline::cuda
