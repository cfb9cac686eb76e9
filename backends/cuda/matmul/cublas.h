#pragma once

#include <cstddef>

#include "fuseline/tensor.h"

namespace fuseline::cuda {

// Opens cuBLASLt and its tables for this type now, rather than at the first Matmul. Throws
// if it is missing.
void load_cublas(ElementType type);

struct CublasAlgorithm {
  std::size_t library_version;  // Of the one that was loaded: 130100 for 13.1.0.
  int compute_capability;
  int id;
  bool splits_sum;
};

// Whether its ReLU epilogue is known to keep a NaN. Some turn it into zero, and the library does
// not say which.
bool relu_passes_nan(const CublasAlgorithm& algorithm);

}  // namespace fuseline::cuda
