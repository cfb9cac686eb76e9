#include "passes/pipeline.h"

#include "graph/verify.h"
#include "passes/projection/projection.h"
#include "passes/simplify/simplify.h"

namespace fuseline {
namespace {

std::vector<Pass> passes_for(const PassOptions& options) {
  if (!options.fusion) return {};
  std::vector<Pass> passes = {{"simplify", simplify}};
  if (options.target.hopper_kernels && options.precision == Precision::kFast) {
    passes.push_back({"narrow_to_float16", narrow_to_float16});
  }
  if (options.target.hopper_kernels || options.target.device == Device::kCpu) {
    passes.push_back({"contract_in_planes", contract_in_planes});
    passes.push_back({"fuse_projections", fuse_projections});
    passes.push_back({"expand_planes", expand_planes});
  }
  return passes;
}

}  // namespace

void run_passes(std::span<const Pass> passes, Graph& graph, PassContext& context) {
  graph.tidy();
  for (const Pass& pass : passes) {
    try {
      pass.run(graph, context);
      graph.tidy();
      verify(graph);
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
