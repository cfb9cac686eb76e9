// Passes fold constants into new ones, and back ends pack them, while the Model keeps the original.
// That buys speed for small weights, and only costs memory for large ones. So while a graph is
// optimised its large weights are inputs, which nothing copies and kernels read where they lie.
#pragma once

#include <span>
#include <vector>

#include "backends/target.h"
#include "graph/graph.h"

namespace fuseline {

// Makes the large constants of `graph` weight inputs, after its other inputs, and returns their
// data. Without fusion it lifts nothing, and evaluates the transposes that import has put off.
std::vector<Tensor> lift_large_weights(Graph& graph, const PassOptions& options);

// Makes them constants again.
void restore_large_weights(Graph& graph, std::span<const Tensor> weights);

}  // namespace fuseline
