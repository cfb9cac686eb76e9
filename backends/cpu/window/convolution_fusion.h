// A convolution with the ops that follow it, which take each box of its sums while it is in cache.
#pragma once

#include <optional>

#include "backends/cpu/kernels/bounds.h"
#include "backends/cpu/loops/tile_program.h"
#include "ops/fused/fusion.h"
#include "ops/window.h"
#include "passes/pass.h"

namespace fuseline::cpu {

// A float32 convolution, then elementwise ops of its shape, then perhaps a Pool whose windows tile
// the plane. Each further operand has either the whole plane or one value for it.
constexpr FusionKind kConvolutionFusion = {"convolution"};

void fuse_convolutions(Graph& graph, PassContext& context);

// The body of such a fusion, with its elementwise ops as one loop.
Graph convolution_in_parts(const Node& fusion);

// A Convolution, alone or in such a fusion. Integers are positions among the node's operands.
struct FusedConvolution {
  explicit FusedConvolution(const Node& node);

  const Node* anchor;
  int input = 0;
  int weights = 1;
  std::optional<int> bias;  // One for each channel, which is added first.
  Bounds bounds;            // These come next.
  // Reads the sums from view 0 and `operands` from view 2 on, and writes view 1.
  std::optional<TileProgram> program;
  std::vector<int> operands;
  const Pool* pool = nullptr;
  // It takes maxima and the program keeps the order of values, so the program may go last.
  bool pools_first = false;
};

}  // namespace fuseline::cpu
