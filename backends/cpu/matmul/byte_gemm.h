// A batch of int8 matrix products with exact int32 results.
//
// oneDNN runs them on processors with AVX-512 VNNI. Without VNNI its kernels saturate the sum of
// each two products at 16 bits, so elsewhere a kernel of our own widens the operands first.
#pragma once

#include <optional>

#include "backends/cpu/matmul/gemm.h"

namespace fuseline::cpu {

// A constant right operand in the form that `byte_gemm_step` wants, or nothing if that is as it
// lies.
std::optional<Tensor> pack_byte_weights(const Tensor& weights, const MatrixLayout& layout);

// `packed` is null, or stands for the right operand of one matmul whose result is not transposed.
Step byte_gemm_step(Gemm gemm, const Tensor* packed, int threads);

}  // namespace fuseline::cpu
