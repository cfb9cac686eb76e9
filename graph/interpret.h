// Runs graphs on the host through their ops' plain definitions.
#pragma once

#include <span>
#include <vector>

#include "graph/graph.h"

namespace fuseline {

// Allocates results of these types and evaluates `op` into them.
std::vector<Tensor> interpret(const Op& op, std::span<const Tensor> operands, const Types& results,
                              const Sizes& sizes);

// An output may share its memory with an input or with another output.
std::vector<Tensor> interpret(const Graph& graph, std::span<const Tensor> inputs,
                              const Sizes& sizes);

// Copies each of `from` into the host tensor of the same size in `to`.
void copy_tensors(std::span<const Tensor> from, std::span<const Tensor> to);

}  // namespace fuseline
