#include "backends/cpu/backend.h"
#include "backends/cpu/window/byte_convolution.h"
#include "backends/cpu/window/convolution_fusion.h"
#include "passes/passes.h"
#include "passes/windows/integer_convolution.h"

namespace fuseline::cpu {

Pipeline pipeline() {
  constexpr ProjectionLimits kTileOfRows = {
      // Past this, a second operand slows a tile more than storing its matmul would.
      .most_sunk_width = 512,
      // Every tile reads all the weights of its fusion, so these should stay in some cache.
      .most_chained_weights = 2 << 20};
  return {{.projection = kTileOfRows},
          {{"join_chunks", join_chunks},
           {"simplify", simplify},
           {"fold_channel_scales", fold_channel_scales},
           {"multiply_byte_patches", multiply_byte_patches},
           {"narrow_integer_convolutions", narrow_integer_convolutions},
           {"keep_gate_order", keep_gate_order},
           {"read_final_states", read_final_states},
           {"fuse_attention", fuse_attention},
           {"contract_in_planes", contract_in_planes},
           {"fuse_projections", fuse_projections},
           {"expand_ops", expand_ops},
           {"read_weights_in_place", read_weights_in_place},
           {"chain_projections", chain_projections},
           {"slice_rows", slice_rows},
           {"fuse_convolutions", fuse_convolutions},
           {"fuse_loops", fuse_loops},
           {"fuse_views", fuse_views}}};
}

}  // namespace fuseline::cpu
