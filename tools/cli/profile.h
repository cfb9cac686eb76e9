// Where a model's time goes. Each node is compiled and timed on its own, on the values that it has
// in the whole model, so this needs nothing of a back end but running. Every time includes a
// launch.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/specializer.h"

namespace fuseline::cli {

struct NodeProfile {
  std::string node;
  std::string actions;  // The kernels and library calls that run it.
  double median_us = 0;
  std::int64_t bytes = 0;  // Of its operands, results and weights, each counted once.
  double flops = 0;        // Of its products and convolutions.
};

// The nodes that run, in order. All of them share `seconds`.
std::vector<NodeProfile> profile_nodes(const GraphSource& source, const EngineOptions& options,
                                       const Tensors& inputs, double seconds);

}  // namespace fuseline::cli
