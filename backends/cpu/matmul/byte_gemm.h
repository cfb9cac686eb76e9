// A batch of int8 matrix products with exact int32 results.
//
// oneDNN runs them on processors with AVX-512 VNNI. Without VNNI its kernels saturate the sum of
// each two products at 16 bits, so elsewhere a kernel of our own widens the operands first, unless
// constant weights are too small to saturate it.
#pragma once

#include <optional>

#include "backends/cpu/matmul/gemm.h"

namespace fuseline::cpu {

struct PackedBytes {
  Tensor panels;
  // Set if the panels take the left operand as uint8, plus 128. For each column, it takes that
  // back.
  std::optional<Tensor> corrections;
};

// A constant right operand in the form that `byte_gemm_step` wants, or nothing if that is as it
// lies.
std::optional<PackedBytes> pack_byte_weights(const Tensor& weights, const MatrixLayout& layout);

// `packed` is null, or stands for the right operand of one matmul whose result is not transposed.
Step byte_gemm_step(Gemm gemm, const PackedBytes* packed, int threads);

}  // namespace fuseline::cpu
