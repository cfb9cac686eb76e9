// Generated kernels: loop and reduction fusions, and each node that they may hold when it is alone.
#pragma once

#include <memory>

#include "backends/cuda/lowering.h"

namespace fuseline::cuda {

bool has_codegen(const Node& node);

std::unique_ptr<Lowering> lower_by_codegen(const Node& node, const LoweringContext& context);

}  // namespace fuseline::cuda
