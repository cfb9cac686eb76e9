// Ends a call whose kernels may raise an alarm, and overwrites its outputs if one did. One block,
// since it nearly always has nothing to do.
//
// Left open: kOutputs.
#pragma once

#include "backends/cuda/kernels/alarm.cuh"

namespace fuseline::cuda {

struct OutputPointers {
  uint64_t* at[kOutputs];
};

struct OutputFills {
  struct {
    int64_t bytes;
    uint64_t pattern;
  } at[kOutputs];
};

extern "C" __global__ void poison(AlarmRelay relay, const __grid_constant__ OutputPointers outputs,
                                  const __grid_constant__ OutputFills fills, int is_last) {
  take_turn();
  if (!relay.is_raised()) return;
  for (int i = 0; i < kOutputs; ++i) {
    const auto [bytes, pattern] = fills.at[i];
    for (int64_t word = threadIdx.x; word < bytes / 8; word += blockDim.x) {
      outputs.at[i][word] = pattern;
    }
    if (threadIdx.x < bytes % 8) {
      reinterpret_cast<uint8_t*>(outputs.at[i] + bytes / 8)[threadIdx.x] =
          pattern >> 8 * threadIdx.x;
    }
  }
  __syncthreads();
  if (is_last && threadIdx.x == 0) relay.pass_on();
}

}  // namespace fuseline::cuda
