#include "ops/builder.h"
#include "ops/indexing.h"
#include "passes/passes.h"

namespace fuseline {

void skip_single_elements(Graph& graph, PassContext& /*context*/) {
  for (const Node* node : std::vector(graph.nodes())) {
    const auto* top = node->as<TopK>();
    const bool keeps_one = node->as<CumSum>() != nullptr || (top != nullptr && top->count == 1);
    if (!keeps_one || node->operand(0)->shape().back() != 1) continue;
    graph.replace_uses(node->result(), node->operand(0));
    if (top == nullptr) continue;
    Builder builder(graph, node->name());
    graph.replace_uses(node->result(1),
                       builder.broadcast(builder.size(0), node->result()->shape()));
  }
}

}  // namespace fuseline
