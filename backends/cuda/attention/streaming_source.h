#pragma once

#include <memory>

#include "backends/cuda/attention/streaming_config.h"

namespace fuseline::cuda {

// Those of streaming.cuh and merge.cuh in kernels/attention.
struct StreamingKernels {
  std::shared_ptr<const Kernel> attention;
  std::shared_ptr<const Kernel> merge;
};

StreamingKernels write_streaming_kernels(const AttentionBody& body,
                                         const AttentionOperands& operands,
                                         const StreamingConfig& config, Precision precision);

}  // namespace fuseline::cuda
