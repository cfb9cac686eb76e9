// A convolution of bytes as a matmul of bytes, whose kernels are exact; see matmul/byte_gemm.h.
// oneDNN's own int8 convolutions are not: their int32 sums pass through float32.
#pragma once

#include "passes/pass.h"

namespace fuseline::cpu {

// Takes each convolution of bytes whose weights are constant, if enough of them share each patch to
// pay for gathering it.
void multiply_byte_patches(Graph& graph, PassContext& context);

}  // namespace fuseline::cpu
