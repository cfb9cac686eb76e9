// If and Loop. Their regions are planned inside the node's scratch memory, and the host decides
// between them as the plan runs.
#pragma once

#include <memory>

#include "backends/cuda/lowering.h"

namespace fuseline::cuda {

std::unique_ptr<Lowering> lower_if(const Node& node, const LoweringContext& context);
std::unique_ptr<Lowering> lower_host_loop(const Node& node, const LoweringContext& context);

}  // namespace fuseline::cuda
