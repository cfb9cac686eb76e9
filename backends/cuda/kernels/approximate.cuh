// Functions of ops/scalar_functions.h on the hardware's exponential and reciprocal, for
// Precision::kFast.
#pragma once

namespace fuseline::cuda::approximate {

__device__ __forceinline__ float exponential(float a) { return __expf(a); }
__device__ __forceinline__ float sigmoid(float a) { return __fdividef(1.0F, 1.0F + __expf(-a)); }
__device__ __forceinline__ float silu(float a) { return a * sigmoid(a); }

}  // namespace fuseline::cuda::approximate
