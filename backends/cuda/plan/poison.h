// The end of a plan whose kernels may raise an Alarm. Later ops could turn a bad element into a
// plausible one, so every output is overwritten: reals with NaN, signed integers with their lowest
// value, unsigned ones with their highest, and bools with false.
#pragma once

#include <memory>

#include "backends/cuda/plan/plan.h"

namespace fuseline::cuda {

const std::shared_ptr<const Kernel>& poison_kernel();

// Appends the launches that poison the outputs of `graph` and pass the alarm to the host.
void add_poison_steps(const Graph& graph, const Sizes& sizes, Plan& plan);

}  // namespace fuseline::cuda
