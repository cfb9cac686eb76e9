// The record kernel: a generated body at each of a run of records, one for each thread.
//
// Were each thread to read its own record, a warp's every access would be spread over many lines.
// Instead the warp copies its 32 records to shared memory, 16 neighbouring bytes for each lane, and
// its results back in the same way. Warps share nothing, so their only barriers are their own.
#pragma once

#include "backends/cuda/kernels/chunks.cuh"
#include "backends/cuda/kernels/simple.cuh"

namespace fuseline::cuda {

// A warp's part of a tensor of records.
template <class S, int kFields>
class WarpRecords {
 public:
  // The thread's record.
  __device__ __forceinline__ S* own() { return reinterpret_cast<S*>(bytes_ + lane() * kPitch); }

  // Only starts the copy; see ptx::wait_for_copies.
  __device__ __forceinline__ void read(const S* tensor, int64_t first, int count) {
    const auto* from = reinterpret_cast<const char*>(tensor + first * kFields);
    for_each_chunk(count, [&](char* staged, int offset, int size) {
      start_reading_chunk(staged, from + offset, size);
    });
  }

  __device__ __forceinline__ void write(S* tensor, int64_t first, int count) {
    auto* to = reinterpret_cast<char*>(tensor + first * kFields);
    for_each_chunk(count, [&](const char* staged, int offset, int size) {
      write_chunk(to + offset, staged, size);
    });
  }

 private:
  static constexpr int kBytes = kFields * sizeof(S);
  // An odd number of the widest accesses that a record allows, so that lanes use different banks.
  static constexpr int kPitch = kBytes % (2 * kChunkBytes) == 0 ? kBytes + kChunkBytes : kBytes;

  static __device__ __forceinline__ unsigned lane() { return threadIdx.x % kWarpThreads; }

  template <class Copy>
  __device__ __forceinline__ void for_each_chunk(int count, Copy copy) {
#pragma unroll
    for (int start = 0; start < kWarpThreads * kBytes; start += kWarpThreads * kChunkBytes) {
      const unsigned offset = start + lane() * kChunkBytes;
      const int size = min(count * kBytes - static_cast<int>(offset), kChunkBytes);
      if (size <= 0) continue;
      copy(bytes_ + offset + offset / kBytes * (kPitch - kBytes), offset,
           kBytes % kChunkBytes == 0 ? kChunkBytes : size);
    }
  }

  alignas(kChunkBytes) char bytes_[kWarpThreads * kPitch];
};

template <int kThreads, class Body>
__device__ __forceinline__ void run_records(const Body& body, int64_t points) {
  __shared__ typename Body::Staged of_warps[kThreads / kWarpThreads];
  typename Body::Staged& staged = of_warps[threadIdx.x / kWarpThreads];
  const int64_t point = thread_in_grid();
  const int64_t first = point & -int64_t{kWarpThreads};
  if (first >= points) return;
  const int count = min(points - first, int64_t{kWarpThreads});

  typename Body::Loaded loaded;
  body.read_records(first, count, staged);
  if (point < points) body.load(point, loaded);
  ptx::wait_for_copies();
  __syncwarp();
  if (point < points) body.visit(point, loaded, staged);
  __syncwarp();
  body.write_records(first, count, staged);
}

}  // namespace fuseline::cuda
