#include "passes/pass.h"

#include <utility>

#include "graph/verify.h"

namespace fuseline {

void PassContext::remark(const Node& node, std::string text) {
  Remark remark = {node.name().empty() ? node.op().name() : node.name(), std::move(text)};
  if (recorded.insert(remark).second) remarks.push_back(std::move(remark));
}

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

}  // namespace fuseline
