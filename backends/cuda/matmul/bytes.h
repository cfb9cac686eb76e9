// The host's side of kernels/byte_matmul.cuh.
#pragma once

#include <memory>

#include "backends/cuda/lowering.h"
#include "ops/strided_contract.h"

namespace fuseline::cuda {

std::shared_ptr<const Kernel> byte_matmul_kernel();

// `matmul` has known sizes and at most one batch axis, and gives the planner's first result.
void plan_byte_matmul(std::shared_ptr<const Kernel> kernel, BatchedMatmul matmul, Location lhs,
                      Location rhs, const NodePlanner& planner);

}  // namespace fuseline::cuda
