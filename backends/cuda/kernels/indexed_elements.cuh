// Left open: Index, kAxisCapacity.
#pragma once

#include "backends/cuda/kernels/alarm.cuh"
#include "backends/cuda/kernels/codegen/pack.cuh"

namespace fuseline::cuda {

// A thread takes so many elements, a block's width apart, and has all their loads in flight.
constexpr int kThreadElements = 4;

__device__ __forceinline__ int64_t element_of_thread(int i) {
  return (int64_t{blockIdx.x} * kThreadElements + i) * blockDim.x + threadIdx.x;
}

// The elements that are gathered or scattered. The axes' strides lead to the data, less the indexed
// axis, and to the indices.
struct IndexedElements {
  int64_t count;
  int64_t extent;    // Of the data's indexed axis,
  int64_t stride;    // and its stride.
  int64_t is_small;  // Whether these elements and the data both number under 2^31.
  int64_t axis_count;
  struct {
    Divisor extent;
    OffsetPair stride;
  } axes[kAxisCapacity];  // Innermost first.

  // Where this thread's elements lie in the data, or -1 for one that is past the count or whose
  // index is out of range. It waits for the earlier kernels, and raises the alarm.
  __device__ __forceinline__ void find(int64_t (&offsets)[kThreadElements], const Index* indices,
                                       const Alarm& alarm) const {
    is_small ? find_by<unsigned>(offsets, indices, alarm)
             : find_by<int64_t>(offsets, indices, alarm);
  }

  template <class Offset>
  __device__ __forceinline__ void find_by(int64_t (&offsets)[kThreadElements], const Index* indices,
                                          const Alarm& alarm) const {
    Offset rests[kThreadElements];
    Offset in_data[kThreadElements] = {};
    Offset in_indices[kThreadElements] = {};
#pragma unroll
    for (int i = 0; i < kThreadElements; ++i) {
      rests[i] = min(static_cast<Offset>(element_of_thread(i)), static_cast<Offset>(count - 1));
    }
#pragma unroll 1
    for (int axis = 0; axis < axis_count; ++axis) {
#pragma unroll
      for (int i = 0; i < kThreadElements; ++i) {
        const Offset at = axis + 1 < axis_count ? axes[axis].extent.split_off(rests[i]) : rests[i];
        in_data[i] += at * static_cast<Offset>(axes[axis].stride.first);
        in_indices[i] += at * static_cast<Offset>(axes[axis].stride.second);
      }
    }
    take_turn();
#pragma unroll
    for (int i = 0; i < kThreadElements; ++i) offsets[i] = indices[in_indices[i]];
    bool is_bad = false;
#pragma unroll
    for (int i = 0; i < kThreadElements; ++i) {
      const uint64_t index = offsets[i] < 0 ? offsets[i] + extent : offsets[i];
      const bool is_in_range = index < extent;
      const Offset offset = in_data[i] + static_cast<Offset>(index) * static_cast<Offset>(stride);
      is_bad |= !is_in_range;
      offsets[i] = is_in_range && element_of_thread(i) < count ? int64_t{offset} : -1;
    }
    if (is_bad) alarm.raise();
  }
};

}  // namespace fuseline::cuda
