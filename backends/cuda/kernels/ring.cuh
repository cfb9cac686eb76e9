// A place in a ring of slots in shared memory.
#pragma once

#include "backends/cuda/kernels/ptx.cuh"

namespace fuseline::cuda {

template <int kSlots>
struct RingPosition {
  int slot = 0;
  unsigned parity = 0;  // Of the number of rounds, and so of the phase of the slot's barriers.

  FUSELINE_INLINE void advance() {
    if (++slot < kSlots) return;
    slot = 0;
    parity ^= 1;
  }
};

}  // namespace fuseline::cuda
