#pragma once

#include <memory>

#include "backends/cuda/lowering.h"

namespace fuseline::cuda {

// The LibraryCall of a Contract is a strided, batched matmul on cuBLASLt, after copying whichever
// tensors that needs. Integers, and sizes too small for the library, take a plain kernel.
std::unique_ptr<Lowering> lower_contract(const Node& node, const LoweringContext& context);

}  // namespace fuseline::cuda
