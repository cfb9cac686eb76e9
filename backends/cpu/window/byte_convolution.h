// A convolution of bytes as a matmul of bytes, whose kernels are exact; see matmul/byte_gemm.h.
// oneDNN's own int8 convolutions are not: their int32 sums pass through float32.
#pragma once

#include "ops/builder.h"

namespace fuseline::cpu {

// `sums` is a convolution of bytes as import spells it, in float64. Gives the same in int32, or
// null unless its weights are constant and enough of them share each patch to pay for gathering it.
Value* convolve_as_byte_matmul(Builder& builder, const Value* sums);

}  // namespace fuseline::cpu
