// The CUDA source for a kMatmulFusion. It holds no size, so layers of any widths share it.
#pragma once

#include <memory>
#include <vector>

#include "backends/cuda/matmul/tiling.h"
#include "backends/cuda/plan/plan.h"

namespace fuseline::cuda {

struct MatmulKernel {
  std::shared_ptr<const Kernel> kernel;
  std::vector<int> epilogues;  // By section. Those that do the same share one.
};

MatmulKernel write_matmul_kernel(const Graph& graph, const MatmulBody& body, const MatmulForm& form,
                                 Precision precision);

}  // namespace fuseline::cuda
