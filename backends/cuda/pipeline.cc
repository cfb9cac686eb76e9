// The passes for a GPU, and what its kernels can take.
#include "backends/cuda/backend.h"
#include "backends/cuda/recurrent/limits.h"
#include "backends/cuda/simple/fourier.h"
#include "backends/cuda/window/limits.h"
#include "ops/fused/scaled.h"
#include "ops/indexing.h"
#include "passes/passes.h"
#include "passes/projection/body.h"
#include "passes/windows/integer_convolution.h"

namespace fuseline::cuda {
namespace {

// Of kernels/projection/hopper/kernel.cuh.
constexpr ProjectionLimits kWarpgroupProjection = {
    .width_step = 32,
    .most_operand_width = 768,  // A tile's operands stay on chip.
    // Past this, a second operand slows the kernel more than storing its matmul would.
    .most_sunk_width = 512,
    // Each block reads all of the weights. Past these sizes a library's tiling is faster: later for
    // pair tensors, whose rows grow as a square.
    .most_weights = 256L * 1024,
    .most_pair_weights = 768L * 768,
    .most_meeting_matmuls = 4,   // Their results are in registers together.
    .most_plane_channels = 256,  // A tile of planes waits in shared memory.
    .hidden_chain = {{.most_operand_width = 256, .most_result_width = 128}},
    .needs_half_operands = true,
    .reads_planes_in_epilogue = true,
    .computes_sizes = true};

// Of kernels/projection/ampere/kernel.cuh, whose operands must stay in registers.
constexpr ProjectionLimits kWarpProjection = [] {
  ProjectionLimits limits = kWarpgroupProjection;
  limits.most_operand_width = 512;
  limits.most_sunk_width = 384;
  limits.most_pair_weights = limits.most_weights;
  return limits;
}();

// Of kernels/matmul/kernel.cuh.
constexpr MatmulLimits kWarpgroupMatmul = {
    .width_step = 8,        // Every line is aligned for TMA.
    .most_width = 1 << 24,  // Offsets in a tile have 32 bits.
    .fewest_weights = 1 << 14,
    .most_sections = 8,
    .most_epilogue_cost = 64,  // The code is unrolled.
    .most_sides = 3};          // They wait in shared memory.

Capabilities capabilities_of(const PassOptions& options) {
  Capabilities capabilities = {.half_operand_fusions = {kProjectionFusion},
                               .most_attention_width = 256,
                               .packs_live_weights = true,
                               .loops_gather = true};
  capabilities.has_kernel = [](const Node& node) {
    return node.as<ScaledContract>() != nullptr || node.as<TruePlaces>() != nullptr ||
           suits_fourier_kernel(node);
  };
  const bool is_hopper = options.target.has_warpgroup_mma;
  capabilities.projection = is_hopper ? kWarpgroupProjection : kWarpProjection;
  if (is_hopper) {
    capabilities.matmul = kWarpgroupMatmul;
    capabilities.outer_product_widths = {16, 32};
  }
  capabilities.channels_last = [options](const Node& node) {
    return channels_last_support(node, options.precision);
  };
  capabilities.stacks_recurrent_layers = [options](std::int64_t hidden, ElementType element) {
    return fits_cluster(hidden, element, options);
  };
  return capabilities;
}

}  // namespace

Pipeline pipeline(const PassOptions& options) {
  Pipeline pipeline = {capabilities_of(options)};
  const bool narrows = options.precision == Precision::kFast;
  const auto add = [&](const Pass& pass, bool is_wanted = true) {
    if (is_wanted) pipeline.passes.push_back(pass);
  };
  add({"join_chunks", join_chunks});
  add({"simplify", fuseline::simplify});
  add({"fold_channel_scales", fold_channel_scales});
  add({"narrow_integer_convolutions", narrow_integer_convolutions});
  add({"lay_channels_last", lay_channels_last});
  add({"fuse_window_epilogues", fuse_window_epilogues});
  add({"keep_gate_order", keep_gate_order});
  add({"read_final_states", read_final_states});
  add({"fuse_recurrent", fuse_recurrent});
  add({"fuse_attention", fuse_attention});
  add({"fuse_outer_products", fuse_outer_products},
      !pipeline.capabilities.outer_product_widths.empty());
  add({"average_in_planes", average_in_planes});
  add({"contract_in_planes", contract_in_planes});
  add({"narrow_stored_values", narrow_stored_values}, narrows);
  add({"fuse_projections", fuse_projections});
  add({"chain_projections", chain_projections});
  add({"narrow_operands", narrow_operands}, narrows);
  add({"fold_factors", fold_factors}, narrows);
  add({"expand_ops", expand_ops});
  add({"skip_single_elements", skip_single_elements});
  add({"fuse_column_scans", fuse_column_scans});
  add({"read_weights_in_place", read_weights_in_place});
  add({"fuse_matmuls", fuse_matmuls}, pipeline.capabilities.matmul.has_value());
  add({"split_long_sums", split_long_sums});
  add({"fuse_epilogues", fuse_epilogues});
  add({"slice_rows", slice_rows});
  add({"fuse_loops", fuse_loops});
  add({"fuse_views", fuse_views});
  return pipeline;
}

}  // namespace fuseline::cuda
