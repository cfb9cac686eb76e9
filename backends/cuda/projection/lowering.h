#pragma once

#include "backends/cuda/lowering.h"

namespace fuseline::cuda {

// Runs a kProjectionFusion node as one launch of kernels/projection/projection.cuh.
std::unique_ptr<Lowering> lower_projection(const Node& node, const LoweringContext& context);

}  // namespace fuseline::cuda
