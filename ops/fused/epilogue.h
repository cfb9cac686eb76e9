#pragma once

#include <array>
#include <optional>

#include "ops/fused/fusion.h"

namespace fuseline {

constexpr FusionKind kEpilogueFusion = {"epilogue"};

// A matmul or a convolution, then perhaps a bias, then perhaps a ReLU: what the body of a
// kEpilogueFusion holds. The bias runs along a matmul's last axis, or over channels.
struct EpilogueFusion {
  const Node* anchor;  // The Contract or the Convolution.
  // Positions among the operands of the fused node.
  std::array<int, 2> operands = {0, 1};
  std::optional<int> bias;
  bool relu = false;

  // An unfused node is the case with neither.
  static EpilogueFusion bare(const Node& node) { return {&node}; }
  static EpilogueFusion of_body(const Graph& body);
};

}  // namespace fuseline
