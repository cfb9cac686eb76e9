// Gather, of words of `bytes` each: elements, or runs of them that share an index.
//
// Left open: what indexed_elements.cuh leaves open.
#pragma once

#include "backends/cuda/kernels/indexed_elements.cuh"

namespace fuseline::cuda {

template <class Word>
__device__ __forceinline__ void gather_words(const void* data, void* result,
                                             const int64_t (&offsets)[kThreadElements],
                                             int64_t count) {
  Word words[kThreadElements];
#pragma unroll
  for (int i = 0; i < kThreadElements; ++i) {
    words[i] = offsets[i] >= 0 ? static_cast<const Word*>(data)[offsets[i]] : Word{};
  }
#pragma unroll
  for (int i = 0; i < kThreadElements; ++i) {
    if (element_of_thread(i) < count) static_cast<Word*>(result)[element_of_thread(i)] = words[i];
  }
}

extern "C" __global__ void gather(const void* data, const Index* indices, void* result,
                                  const __grid_constant__ IndexedElements words, Alarm alarm,
                                  int bytes) {
  int64_t offsets[kThreadElements];
  words.find(offsets, indices, alarm);
  if (bytes == 16) gather_words<uint4>(data, result, offsets, words.count);
  if (bytes == 8) gather_words<uint64_t>(data, result, offsets, words.count);
  if (bytes == 4) gather_words<uint32_t>(data, result, offsets, words.count);
  if (bytes == 2) gather_words<uint16_t>(data, result, offsets, words.count);
  if (bytes == 1) gather_words<uint8_t>(data, result, offsets, words.count);
}

}  // namespace fuseline::cuda
