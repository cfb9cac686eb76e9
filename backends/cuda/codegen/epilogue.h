#pragma once

#include <optional>
#include <string>

#include "backends/cuda/simple/simple_kernel.h"
#include "ops/fused/epilogue.h"

namespace fuseline::cuda {

// Declares kBias and kRelu, for a kernel that calls `finish_sum`.
inline std::string declare_epilogue(const EpilogueFusion& fusion) {
  return declare_flag("kBias", fusion.bias.has_value()) + declare_flag("kRelu", fusion.relu);
}

inline Epilogue plan_epilogue(const EpilogueFusion& fusion, const NodePlanner& planner) {
  return {fusion.bias ? std::optional(planner.operand(*fusion.bias)) : std::nullopt, fusion.relu};
}

// Such a kernel takes a pointer even if there is no bias.
inline Location bias_argument(const EpilogueFusion& fusion, const NodePlanner& planner) {
  return plan_epilogue(fusion, planner).bias.value_or(Location());
}

}  // namespace fuseline::cuda
