// CumSum: a block for each row, which it walks in chunks of one element a thread. Warps scan by
// shuffles, and pass their totals through shared memory between two barriers.
//
// Left open: Element.
#pragma once

namespace fuseline::cuda {

template <class T>
__device__ __forceinline__ T scan_warp(T value) {
  for (int distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (threadIdx.x % 32 >= distance) value += earlier;
  }
  return value;
}

extern "C" __global__ void __launch_bounds__(1024)
    cumulative_sum(const Element* input, Element* result, int64_t rows, int64_t length) {
  using Sum = SumOf<Element>;
  __shared__ Sum warp_totals[32];
  const unsigned lane = threadIdx.x % 32;
  const unsigned warp = threadIdx.x / 32;
  take_turn();
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    CompensatedSum<Sum> carry;
    for (int64_t start = 0; start < length; start += blockDim.x) {
      const bool inside = start + threadIdx.x < length;
      const int64_t at = row * length + start + threadIdx.x;
      const Sum in_warp = scan_warp(inside ? static_cast<Sum>(widen(input[at])) : Sum{0});
      __syncthreads();
      if (lane == 31) warp_totals[warp] = in_warp;
      __syncthreads();
      const Sum through_warp = scan_warp(lane < blockDim.x / 32 ? warp_totals[lane] : Sum{0});
      const Sum before_warp = __shfl_sync(kWholeWarp, through_warp, (warp + 31) % 32);
      const Sum total = carry.value + ((warp > 0 ? before_warp : Sum{0}) + in_warp);
      if (inside) result[at] = narrow<Element>(static_cast<Compute<Element>>(total));
      carry.add(__shfl_sync(kWholeWarp, through_warp, 31));
    }
  }
}

}  // namespace fuseline::cuda
