// The part of a node that gives a slice of its results, from slices of its operands.
#pragma once

#include <optional>
#include <vector>

#include "graph/graph.h"

namespace fuseline {

constexpr int kWhole = -1;

// A node's operand or result by its position: a slice of it along `axis`, or all of it.
struct Portion {
  int index;
  int axis = kWhole;
};

struct NodePart {
  Op op;
  std::vector<Portion> operands;
};

// The op that gives `results`, in that order, where every slice has the same start and `size`.
// Empty if they do not follow from such slices alone. Weights are never sliced, nor is the last
// axis of a fusion's result, since kernels are made for those as they are.
std::optional<NodePart> part_of(const Node& node, const std::vector<Portion>& results,
                                const Dim& size);

}  // namespace fuseline
