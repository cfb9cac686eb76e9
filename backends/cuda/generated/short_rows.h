// Launches of kernels/short_rows.cuh, for a reduction whose layout has `staging`.
#pragma once

#include <cstdint>

#include "backends/cuda/generated/generated_kernel.h"

namespace fuseline::cuda {

KernelFrame short_rows_frame(const RowStaging& staging, const Dim& length);

KernelLaunch short_rows_launch(const GeneratedKernel& kernel, const RowStaging& staging,
                               const NodePlanner& planner, std::int64_t rows, std::int64_t length,
                               int processors);

}  // namespace fuseline::cuda
