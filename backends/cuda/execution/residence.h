#pragma once

#include "backends/cuda/driver/driver.h"
#include "backends/executable.h"

namespace fuseline::cuda {

// Throws if a tensor that is marked as on the GPU is not in memory of `device`, nor managed or
// page-locked. A kernel that touched it could leave the whole process without its GPU. Where the
// caller vouches that its tensors lie together, one stands for all.
void require_tensors_on(CUdevice device, const Graph& graph, const Call& call);

}  // namespace fuseline::cuda
