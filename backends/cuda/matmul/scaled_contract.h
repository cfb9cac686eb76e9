#pragma once

#include <memory>

#include "backends/cuda/lowering.h"

namespace fuseline::cuda {

// The library's matmul of the planes, and then kernels/repair_sums.cuh.
std::unique_ptr<Lowering> lower_scaled_contract(const Node& node, const LoweringContext& context);

}  // namespace fuseline::cuda
