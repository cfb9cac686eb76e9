#pragma once

#include <array>
#include <optional>

#include "ops/fused/fusion.h"
#include "ops/strided_contract.h"

namespace fuseline {

// A matmul or a convolution, then perhaps a bias, then perhaps a ReLU. The bias runs along a
// matmul's last axis, or over channels.
constexpr FusionKind kEpilogueFusion = {"epilogue"};
// One kernel between the movement ops that it reads and writes through; see ops/strided_view.h. The
// body, run op by op, makes the copies instead.
constexpr FusionKind kStridedFusion = {"strided"};

// [..., K] x [K, M] or [M, K] -> [..., M], in one type.
bool is_matmul_with_matrix(const Node& node);

// A Contract or a Convolution: alone, in an epilogue fusion, or as either in a strided fusion.
struct LibraryCall {
  const Node* anchor;
  const Value* result;  // The anchor's, after the epilogue.
  // Positions among the operands of the outermost node.
  std::array<int, 2> operands = {0, 1};
  std::optional<int> bias;
  bool relu = false;
  std::optional<StridedContract> contract;  // If the anchor is one.
  std::array<bool, 3> is_view = {};         // For each of its tensors.

  // Unset for any other node.
  static std::optional<LibraryCall> of(const Node& node);
};

}  // namespace fuseline
