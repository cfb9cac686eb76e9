// Cuts a graph that computes sizes into parts that compute none, so that neither passes nor back
// ends know of such sizes. Between two parts the host reads sizes, and values stay where they are.
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"

namespace fuseline {

// Values pass through numbered slots. The graph's inputs fill the first.
struct GraphPart {
  Graph graph;
  std::vector<int> inputs;  // The slot of each.
  // The outputs are values for these slots, and then these sizes. Those of the last part are the
  // whole graph's.
  std::vector<int> outputs;
  std::vector<std::string> sizes;
};

struct Cut {
  // Each gives one size that follows from the sizes of the inputs by a little arithmetic, such as
  // a real scale. They have no inputs, so nothing need wait for them.
  std::vector<GraphPart> formulas;
  std::vector<GraphPart> stages;
  int slots = 0;
};

// A size is computed in the first stage that can, so there are few. Any other node goes into the
// last that it can, so most of a model is still fused as one graph.
Cut cut_at_computed_sizes(const Graph& graph);

}  // namespace fuseline
