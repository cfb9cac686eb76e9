// Nodes that run as graphs of simpler nodes, inside one step.
#pragma once

#include "backends/cpu/lowering.h"
#include "ops/builder.h"

namespace fuseline::cpu {

using fuseline::graph_of;

// The node itself, or the body of a fusion.
Graph graph_of(const Node& node);
// The node in float32, between casts from and to its 16-bit type.
Graph widened_graph_of(const Node& node);

// Runs `graph`, whose inputs and outputs are the step's operands and results.
Lowering lower_graph(Graph graph);

}  // namespace fuseline::cpu
