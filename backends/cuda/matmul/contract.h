#pragma once

#include <memory>

#include "backends/cuda/lowering.h"
#include "ops/fused/epilogue.h"

namespace fuseline::cuda {

// A Contract is one strided, batched matmul on cuBLASLt, after transposing whichever tensors that
// needs. Integers, and sizes too small for the library, take a plain kernel. A Contract that has an
// epilogue must need no transposing.
std::unique_ptr<Lowering> lower_contract(const EpilogueFusion& fusion,
                                         const LoweringContext& context);

}  // namespace fuseline::cuda
