// Scatter: a thread for each update.
//
// Left open: Element, kReplaces, `combine`, and what indexed_elements.cuh leaves open.
#pragma once

#include "backends/cuda/kernels/indexed_elements.cuh"

namespace fuseline::cuda {

// Combines `update` into `*target`, by compare-and-swap on the aligned `Word` that holds it.
template <class Word>
__device__ void combine_atomically(Element* target, Element update) {
  const uint64_t byte = reinterpret_cast<uint64_t>(target) % sizeof(Word);
  auto* word = reinterpret_cast<Word*>(reinterpret_cast<char*>(target) - byte);
  for (Word seen = *word;;) {
    Word wanted = seen;
    Element value;
    memcpy(&value, reinterpret_cast<char*>(&wanted) + byte, sizeof(value));
    value = narrow<Element>(combine(widen(value), widen(update)));
    memcpy(reinterpret_cast<char*>(&wanted) + byte, &value, sizeof(value));
    const Word found = atomicCAS(word, seen, wanted);
    if (found == seen) return;
    seen = found;
  }
}

// `result` already holds the data.
extern "C" __global__ void scatter(const Element* updates, const Index* indices, Element* result,
                                   const __grid_constant__ IndexedElements elements, Alarm alarm) {
  const int64_t element = thread_in_grid();
  take_turn();
  if (element >= elements.count) return;
  const int64_t offset = elements.data_offset(element, indices);
  if (offset < 0) {
    alarm.raise();
  } else if constexpr (kReplaces) {
    result[offset] = updates[element];
  } else if constexpr (sizeof(Element) == 8) {
    combine_atomically<uint64_t>(result + offset, updates[element]);
  } else if constexpr (sizeof(Element) == 4) {
    combine_atomically<uint32_t>(result + offset, updates[element]);
  } else {
    combine_atomically<uint16_t>(result + offset, updates[element]);
  }
}

}  // namespace fuseline::cuda
