#pragma once

#include <memory>

#include "backends/cuda/lowering.h"

namespace fuseline::cuda {

// The lowering of a node that is not free. The node outlives it; the context does not. Throws
// kUnimplemented if the GPU cannot run the node.
std::unique_ptr<Lowering> lower(const Node& node, const LoweringContext& context);

}  // namespace fuseline::cuda
