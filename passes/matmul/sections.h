// Finds the epilogue of each matmul that a kMatmulFusion may hold.
//
// A value's level is the most such matmuls on any path to it. An epilogue reads only its own
// matmuls and values of lower levels. So no path joins two sections of one level, and any of them
// may share a launch.
#pragma once

#include <vector>

#include "passes/pass.h"

namespace fuseline {

struct MatmulSection {
  int level;
  std::vector<Node*> matmuls;
  std::vector<Node*> epilogue;  // Each node is after its operands.
  Values results;

  [[nodiscard]] std::vector<Node*> nodes() const;
};

// Whether the kernel can take `node`, once any constant matrix lies the way up that it needs.
bool suits_matmul_kernel(const Node& node, const PassContext& context);

// In the graph's order.
std::vector<MatmulSection> find_matmul_sections(const Graph& graph, const PassContext& context);

}  // namespace fuseline
