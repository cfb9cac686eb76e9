// Copies between a tensor and shared memory, in aligned chunks. Only a tensor's last chunk may be
// short. That goes a byte at a time, as memcheck takes every cp.async to read a whole chunk.
#pragma once

#include "backends/cuda/kernels/codegen/pack.cuh"

namespace fuseline::cuda {

constexpr int kChunkBytes = 16;

__device__ __forceinline__ void copy_short_chunk(char* to, const char* from, int bytes) {
#pragma unroll 1
  for (int i = 0; i < bytes; ++i) to[i] = from[i];
}

// See ptx::wait_for_copies.
__device__ __forceinline__ void start_reading_chunk(char* staged, const char* from, int bytes) {
  if (bytes == kChunkBytes) {
    ptx::start_copy(ptx::shared_address(staged), from);
  } else {
    copy_short_chunk(staged, from, bytes);
  }
}

__device__ __forceinline__ void write_chunk(char* to, const char* staged, int bytes) {
  if (bytes == kChunkBytes) {
    store_pack(to, load_pack<kChunkBytes>(staged));
  } else {
    copy_short_chunk(to, staged, bytes);
  }
}

}  // namespace fuseline::cuda
