#include "passes/pipeline.h"

#include <utility>

#include "graph/verify.h"
#include "passes/channel_folding.h"
#include "passes/fuse_epilogues.h"
#include "passes/loops/loop_fusion.h"
#include "passes/projection/projection.h"
#include "passes/recurrent/fuse_recurrent.h"
#include "passes/recurrent/gate_order.h"
#include "passes/simplify/simplify.h"

namespace fuseline {
namespace {

std::vector<Pass> passes_for(const PassOptions& options) {
  if (!options.fusion) return {};
  std::vector<Pass> passes = {{"simplify", simplify}};
  passes.push_back({"fold_channel_scales", fold_channel_scales});
  passes.push_back({"keep_gate_order", keep_gate_order});
  passes.push_back({"fuse_recurrent", fuse_recurrent});
  if (options.target.hopper_kernels || options.target.device == Device::kCpu) {
    const bool narrows = options.target.hopper_kernels && options.precision == Precision::kFast;
    passes.push_back({"contract_in_planes", contract_in_planes});
    if (narrows) passes.push_back({"narrow_stored_values", narrow_stored_values});
    passes.push_back({"fuse_projections", fuse_projections});
    if (narrows) {
      passes.push_back({"narrow_operands", narrow_operands});
      passes.push_back({"expand_scaling", expand_scaling});
    }
    passes.push_back({"expand_planes", expand_planes});
  }
  passes.push_back({"read_weights_in_place", read_weights_in_place});
  if (options.target.device == Device::kCuda) passes.push_back({"fuse_epilogues", fuse_epilogues});
  if (options.target.device == Device::kCpu) {
    passes.push_back({"chain_projections", chain_projections});
  }
  passes.push_back({"fuse_loops", fuse_loops});
  return passes;
}

}  // namespace

void run_passes(std::span<const Pass> passes, Graph& graph, PassContext& context) {
  graph.tidy();
  std::int64_t verified_edits = -1;
  for (const Pass& pass : passes) {
    try {
      pass.run(graph, context);
      graph.tidy();
      if (std::exchange(verified_edits, graph.edits()) != graph.edits()) verify(graph);
    } catch (const Error& error) {
      if (error.code() == absl::StatusCode::kResourceExhausted) throw;
      internal_error("pass '", pass.name, "' failed: ", error.what());
    }
  }
}

std::vector<Remark> optimize(Graph& graph, const PassOptions& options) {
  PassContext context = {.options = options};
  run_passes(passes_for(options), graph, context);
  return std::move(context.remarks);
}

}  // namespace fuseline
