#include "passes/pipeline.h"

#include "graph/verify.h"

namespace fuseline {
namespace {

std::vector<Pass> passes_for(const PassOptions& options) {
  if (!options.fusion) return {};
  return {};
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
