// Follows an affine access backward through the ops that move elements.
#pragma once

#include <variant>

#include "backends/cpu/loops/tiling.h"
#include "graph/graph.h"

namespace fuseline::cpu {

// The access would be affine if this axis of the index space were two, the inner one of this
// extent.
struct AxisSplit {
  std::size_t axis;
  std::int64_t inner;

  void apply(Extents& extents) const;
  void apply(Access& access) const;
};

// No strides describe the access.
struct NotAffine {};

// Where a nest over `extents` reads an operand of `node`, if it reads the result under `access`.
// `node` is elementwise, or a Reshape, Transpose, Slice or Broadcast.
std::variant<Access, AxisSplit, NotAffine> operand_access(const Node& node, int operand,
                                                          const Access& access,
                                                          const Extents& extents,
                                                          const Sizes& sizes);

}  // namespace fuseline::cpu
