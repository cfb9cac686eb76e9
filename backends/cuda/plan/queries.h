// What the run time needs to know of a plan. Needs no GPU.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "absl/functional/function_ref.h"
#include "backends/cuda/plan/plan.h"
#include "backends/executable.h"

namespace fuseline::cuda {

// Those inside branches and loops too.
void for_each_step(std::span<const Step> steps, absl::FunctionRef<void(const Step&)> visit);

// Whether some kernel takes an argument of this kind.
template <class Kind>
bool takes(std::span<const Step> steps) {
  bool found = false;
  for_each_step(steps, [&](const Step& step) {
    const auto* launch = std::get_if<KernelLaunch>(&step.action);
    found |= launch != nullptr && std::ranges::any_of(launch->arguments, [](const Argument& value) {
               return std::holds_alternative<Kind>(value);
             });
  });
  return found;
}

// All that the action itself reads or writes; not what the steps inside it do.
void for_each_location(const Action& action, absl::FunctionRef<void(const Location&)> visit);

// About the host memory that the plan takes, together with its commands.
std::size_t footprint_bytes(const Plan& plan);

// The steps inside a branch or a loop follow it, once each.
PlanSummary summarize(const Plan& plan);

}  // namespace fuseline::cuda
