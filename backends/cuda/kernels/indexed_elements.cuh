// Left open: Index, kAxisCapacity.
#pragma once

#include "backends/cuda/kernels/alarm.cuh"

namespace fuseline::cuda {

// The elements that are gathered or scattered. `places` leads to the data, less the indexed axis,
// and to the indices.
struct IndexedElements {
  int64_t count;
  int64_t extent;  // Of the data's indexed axis,
  int64_t stride;  // and its stride.
  PairedAxes<kAxisCapacity> places;

  // -1 if the index is out of range.
  __device__ __forceinline__ int64_t data_offset(int64_t element, const Index* indices) const {
    const OffsetPair offset = places.at(element);
    int64_t index = indices[offset.second];
    if (index < 0) index += extent;
    return index >= 0 && index < extent ? offset.first + index * stride : -1;
  }
};

}  // namespace fuseline::cuda
