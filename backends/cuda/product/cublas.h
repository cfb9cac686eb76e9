#pragma once

#include "fuseline/tensor.h"

namespace fuseline::cuda {

// Opens cuBLASLt and its tables for this type now, rather than at the first MatrixProduct. Throws
// if it is missing.
void load_cublas(ElementType type);

}  // namespace fuseline::cuda
