#pragma once

#include <memory>

#include "backends/cuda/lowering.h"
#include "ops/fused/library_call.h"

namespace fuseline::cuda {

// On cuDNN, unless it is tiny or depthwise, or cuDNN does not take it: those have a plain kernel.
std::unique_ptr<Lowering> lower_convolution(const LibraryCall& call,
                                            const LoweringContext& context);

std::unique_ptr<Lowering> lower_pool(const Node& node);

}  // namespace fuseline::cuda
