#pragma once

#include "backends/cuda/plan/plan.h"
#include "backends/executable.h"

namespace fuseline::cuda {

// The steps inside a branch or a loop follow it, once each.
PlanSummary summarize(const Plan& plan);

}  // namespace fuseline::cuda
