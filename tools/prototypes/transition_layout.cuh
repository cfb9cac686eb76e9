// The transition kernel's parameters, and how its weights are packed.
#pragma once

namespace fuseline::cuda::transition {

constexpr int kWidth = 128;
constexpr int kChunk = 32;  // Hidden channels.

struct Work {
  void *input, *output;  // Row-major.
  const char* weights;
  const float *scale, *shift;  // The LayerNorm's.
  float epsilon;
  unsigned rows;
  int chunks;
};

// Byte offsets in a chunk of packed weights, which is an image of its slot in shared memory.
struct ChunkLayout {
  static constexpr int kUpPanelBytes = 2 * kChunk * 128;
  static constexpr int kDownOffset = kWidth / 64 * kUpPanelBytes;
  static constexpr int kBytes = kDownOffset + kWidth * kChunk * 2;

  // A channel's place in wgmma's order, given that a lane loads and stores eight neighbours.
  __host__ __device__ static constexpr int column_of(int channel) {
    return channel / 32 * 32 + channel % 8 / 2 * 8 + channel % 32 / 8 * 2 + channel % 2;
  }

  // Lines 0 to 31 hold half of a, and lines 32 to 63 hold b.
  __host__ __device__ static constexpr int up(int line, int channel) {
    const int k = column_of(channel);
    return k / 64 * kUpPanelBytes + line * 128 + (k % 64 / 8 ^ line % 8) * 16 + k % 8 * 2;
  }

  __host__ __device__ static constexpr int down(int channel, int hidden) {
    const int line = column_of(channel);
    return kDownOffset + line * 64 + (hidden / 8 ^ line / 2 % 4) * 16 + hidden % 8 * 2;
  }
};

// What a compiled variant tells the harness.
struct Description {
  bool is_bfloat16;
  int threads, shared_bytes;
};

}  // namespace fuseline::cuda::transition
