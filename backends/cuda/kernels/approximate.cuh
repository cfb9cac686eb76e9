// Functions of ops/scalar_functions.h on the hardware's exponential and reciprocal, for
// Precision::kFast.
#pragma once

#include "backends/cuda/kernels/ptx.cuh"

namespace fuseline::cuda::approximate {

// Squaring reaches the subnormal numbers in fewer instructions than __expf takes.
__device__ __forceinline__ float exponential(float a) {
  constexpr float kHalfLog2E = 0.72134752F;
  const float root = ptx::approximate_power_of_two(a * kHalfLog2E);
  return root * root;
}

constexpr float kLog2E = 1.44269504F;

// 1 / (1 + 2^-a). Its error is relative to the result, where that of one made from tanh is not.
__device__ __forceinline__ float binary_sigmoid(float a) {
  return ptx::approximate_reciprocal(1 + ptx::approximate_power_of_two(-a));
}

// The same to within 1e-5 of the result, or 2^-125, with the reciprocal made by two steps of
// Newton's method. It is for code that waits on the special-function unit, which this uses half as
// much.
__device__ __forceinline__ float binary_sigmoid_by_newton(float a) {
  const float divisor = 1 + ptx::approximate_power_of_two(ptx::minimum(-a, 125));
  const float guess = __int_as_float(0x7EF311C7 - __float_as_int(divisor));  // Within 5.1%.
  const float error = fmaf(-divisor, guess, 1);
  const float better = fmaf(guess, error, guess);
  return fmaf(better, error * error, better);
}

__device__ __forceinline__ float sigmoid(float a) { return binary_sigmoid(kLog2E * a); }
__device__ __forceinline__ float silu(float a) { return a * sigmoid(a); }

// The normal distribution's tail past |a| is a power of two, whose exponent is this minimax
// polynomial. The tail's relative error is under 5e-6 up to 6, and past that it falls away to zero.
__device__ __forceinline__ float gelu(float a) {
  constexpr float kTerms[] = {6.07261682e-5F,
                              -9.23185784e-4F,
                              8.47684778e-3F,
                              -5.38909398e-2F,
                              -0.458541572F,
                              -1.15121436F,
                              -1};
  float exponent = -1.79378071e-6F;
#pragma unroll
  for (const float term : kTerms) exponent = fmaf(exponent, fabsf(a), term);
  const float tail = ptx::approximate_power_of_two(exponent);
  return a * (a < 0 ? tail : 1 - tail);
}

}  // namespace fuseline::cuda::approximate
