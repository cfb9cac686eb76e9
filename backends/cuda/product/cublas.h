#pragma once

#include "backends/cuda/plan.h"
#include "fuseline/tensor.h"
#include "passes/target.h"

namespace fuseline::cuda {

// Opens cuBLASLt and its tables for this type now, rather than at the first MatrixProduct. Throws
// if it is missing.
void load_cublas(ElementType type);

// Whether this product of two matrices may have a ReLU as its epilogue. That of many of cuBLASLt's
// kernels turns NaN into zero. Needs no GPU.
bool cublas_relu_passes_nan(const MatrixProduct& product, const Target& target);

}  // namespace fuseline::cuda
