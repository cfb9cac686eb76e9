// Launches of kernels/codegen/short_rows.cuh, for a reduction whose layout has `staging`.
#pragma once

#include <cstdint>

#include "backends/cuda/codegen/nest_kernel.h"

namespace fuseline::cuda {

KernelFrame short_rows_frame(const RowStaging& staging, const Dim& length);

KernelLaunch short_rows_launch(const NestKernel& kernel, const RowStaging& staging,
                               const NodePlanner& planner, std::int64_t rows, std::int64_t length,
                               int processors);

}  // namespace fuseline::cuda
