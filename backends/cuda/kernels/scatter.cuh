// Scatter. The result may be of a wider type than the updates.
//
// Left open: Element, Accumulator, kReplaces, kAdds, `combine`, and what indexed_elements.cuh
// leaves open.
#pragma once

#include "backends/cuda/kernels/indexed_elements.cuh"

namespace fuseline::cuda {

// Combines `update` into `*target`, by compare-and-swap on the aligned `Word` that holds it.
template <class Word, class S>
__device__ void combine_by_swapping(S* target, Compute<S> update) {
  using Bits = Unsigned<sizeof(S)>;
  const int byte = sizeof(S) < sizeof(Word) ? reinterpret_cast<uint64_t>(target) % sizeof(Word) : 0;
  const int shift = 8 * byte;
  auto* word = reinterpret_cast<Word*>(reinterpret_cast<char*>(target) - byte);
  for (Word seen = *word;;) {
    // Not by bytes: ptxas 13.0 takes the store of a 16-bit real's low byte for a conversion.
    const auto old = static_cast<Bits>(seen >> shift);
    const auto combined = bit_cast<Bits>(narrow<S>(combine(widen(bit_cast<S>(old)), update)));
    const auto wanted = static_cast<Word>(seen ^ static_cast<Word>(old ^ combined) << shift);
    if (wanted == seen) return;
    const Word found = atomicCAS(word, seen, wanted);
    if (found == seen) return;
    seen = found;
  }
}

// Swaps take time quadratic in the threads that meet, so sums use the hardware's addition.
template <class S>
__device__ void combine_atomically(S* target, Compute<S> update) {
  if constexpr (kAdds && sizeof(S) >= 4) {
    atomicAdd(reinterpret_cast<SumOf<S>*>(target), static_cast<SumOf<S>>(update));
  } else if constexpr (sizeof(S) == 8) {
    combine_by_swapping<uint64_t>(target, update);
  } else if constexpr (sizeof(S) == 4) {
    combine_by_swapping<uint32_t>(target, update);
  } else {
    combine_by_swapping<uint16_t>(target, update);
  }
}

// `result` already holds the data.
extern "C" __global__ void scatter(const Element* updates, const Index* indices,
                                   Accumulator* result,
                                   const __grid_constant__ IndexedElements elements, Alarm alarm) {
  int64_t offsets[kThreadElements];
  elements.find(offsets, indices, alarm);
  Element values[kThreadElements];
#pragma unroll
  for (int i = 0; i < kThreadElements; ++i) {
    values[i] = updates[min(element_of_thread(i), elements.count - 1)];
  }
#pragma unroll
  for (int i = 0; i < kThreadElements; ++i) {
    if (offsets[i] < 0) continue;
    if constexpr (kReplaces) {
      reinterpret_cast<Element*>(result)[offsets[i]] = values[i];
    } else {
      combine_atomically(result + offsets[i], widen(values[i]));
    }
  }
}

}  // namespace fuseline::cuda
