// Decides which projections run in one kernel.
#pragma once

#include <vector>

#include "passes/projection/stages.h"

namespace fuseline {

// Matmuls over the same rows, and their epilogue.
struct ProjectionGroup {
  std::vector<Node*> matmuls;
  std::vector<Node*> epilogue;  // Elementwise nodes, and ToPlanes.

  [[nodiscard]] std::vector<Node*> nodes() const;
  // The distinct left operands.
  [[nodiscard]] Values operands() const;
};

// Matmuls share a group if their results meet in one epilogue, or if they have the same operand.
// Remarks on those that no kernel can take.
std::vector<ProjectionGroup> group_projections(const Graph& graph, const Stages& stages,
                                               PassContext& context);

}  // namespace fuseline
