// What a back end's fused kernels can take. Each back end fills this in beside its list of passes,
// so that no pass knows a device or a kernel.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <vector>

#include "ops/fused/fusion.h"

namespace fuseline {

constexpr std::int64_t kNoLimit = std::numeric_limits<std::int64_t>::max();

struct HiddenChainLimits {
  std::int64_t most_operand_width;  // Of the other matmuls' left operands together.
  std::int64_t most_result_width;
};

// Of the kernel that runs a kProjectionFusion. Widths count channels, and weights elements.
struct ProjectionLimits {
  std::int64_t width_step = 1;                 // Both sides of a weight are multiples of it.
  std::int64_t most_operand_width = kNoLimit;  // Of a kernel's left operands together.
  // The same, where a matmul joins a kernel only to save storing its result.
  std::int64_t most_sunk_width = kNoLimit;
  std::int64_t most_weights = kNoLimit;          // Of one matmul.
  std::int64_t most_pair_weights = kNoLimit;     // The same, for operands of rank 4 or more.
  std::int64_t most_chained_weights = kNoLimit;  // Of the matmuls that a tile passes in turn.
  std::int64_t most_meeting_matmuls = kNoLimit;  // Whose results one epilogue reads.
  std::int64_t most_plane_channels = kNoLimit;   // That a kernel reads from planes.
  // Set for a kernel whose only chain is one matmul of hidden values, which it sums in registers.
  std::optional<HiddenChainLimits> hidden_chain;
  // Operands and planes have 16 bits, so float32 ones are taken only if they may be narrowed.
  bool needs_half_operands = false;
  bool reads_planes_in_epilogue = false;
  bool computes_sizes = false;  // A body may hold a SizeValue.
};

// Whether a node is a convolution or a pool that can run as a window fusion.
enum class ChannelsLast : std::uint8_t { kNo, kAlone, kWithEpilogue };

// Of the kernel that runs a kMatmulFusion.
struct MatmulLimits {
  std::int64_t width_step;  // Both sides of a weight are multiples of it.
  std::int64_t most_width;
  std::int64_t fewest_weights;  // Of one matmul.
  int most_sections;
  int most_epilogue_cost;  // See passes/matmul/body.h.
  int most_sides;  // Of one epilogue: of those that have both rows and columns, and of the others.
};

struct Capabilities {
  // Whether a node that has an expansion runs better as it is.
  std::function<bool(const Node&)> has_kernel = [](const Node& /*node*/) { return false; };
  std::function<ChannelsLast(const Node&)> channels_last = [](const Node& /*node*/) {
    return ChannelsLast::kNo;
  };
  std::optional<ProjectionLimits> projection;
  std::optional<MatmulLimits> matmul;
  std::vector<FusionKind> half_operand_fusions;  // Their kernels multiply only 16-bit operands.
  std::int64_t most_attention_width = kNoLimit;  // Of a head's keys, and of its values.
  std::vector<Dim> outer_product_widths;  // That either side of a kOuterProductFusion may have.
  // Whether recurrent layers of this hidden size may be stacked, and given a head.
  std::function<bool(std::int64_t hidden, ElementType element)> stacks_recurrent_layers;
  // Whether each call computes the formulas of live weights ahead of its kernels, and packs them on
  // the way. Otherwise a kernel reads a live matrix where it lies, either way up.
  bool packs_live_weights = false;
  bool loops_gather = false;  // Whether a loop or a reduction may hold a Gather that is in range.
};

}  // namespace fuseline
