// Turns a graph's constants into live weights, kept the way that PyTorch keeps its parameters.
#pragma once

#include <source_location>
#include <vector>

#include "graph/graph.h"
#include "tools/conformance/harness.h"
#include "tools/conformance/inputs.h"

namespace fuseline {

struct WeightStorage {
  // Whether a matrix is kept as [out, in], and a recurrent layer's gates in PyTorch's order.
  bool as_torch = true;
  // Whether 16-bit weights are kept in float32, and cast at each use.
  bool is_mixed = false;
};

// Each real constant of more than one element becomes a weight input.
struct LiveGraph {
  explicit LiveGraph(const Graph& original, const WeightStorage& storage = {});

  // `inputs` and the weights.
  [[nodiscard]] Tensors with_weights(Tensors inputs) const;

  Graph graph;
  Tensors weights;
};

// `expect_conforms` for the live form of `graph`. The harness changes the weights between calls.
void expect_conforms_live(const Graph& graph, std::vector<InputSpec> specs,
                          const WeightStorage& storage = {},
                          std::source_location where = std::source_location::current());

}  // namespace fuseline
