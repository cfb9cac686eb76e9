// Nodes that run as graphs of simpler nodes, inside one step.
#pragma once

#include <functional>
#include <memory>

#include "backends/cpu/lowering.h"
#include "ops/builder.h"

namespace fuseline::cpu {

// Given a node's operands, builds its results.
using Expansion = std::function<Values(Builder& builder, Values operands)>;

// A graph with an input for each operand of `node`. A constant operand's input is unused: `expand`
// receives the constant itself.
Graph graph_of(const Node& node, const Expansion& expand);
// The node itself, or the body of a fusion.
Graph graph_of(const Node& node);
// The node in float32, between casts from and to its 16-bit type.
Graph widened_graph_of(const Node& node);

// Runs `graph`, whose inputs and outputs are the step's operands and results.
Lowering lower_graph(Graph graph);

}  // namespace fuseline::cpu
