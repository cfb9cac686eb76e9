#include "graph/verify.h"

#include <unordered_map>

namespace fuseline {

void verify(const Graph& graph) {
  std::unordered_map<const Value*, std::size_t> uses;
  for (const Value* input : graph.inputs()) uses[input] = 0;
  for (const Node* node : graph.nodes()) {
    const auto fail = [&](const char* fault) {
      internal_error(node->op().name(), " '", node->name(), "' ", fault);
    };
    for (const Value* operand : node->operands()) {
      if (!uses.contains(operand)) fail("uses a value that is not defined before it");
      ++uses[operand];
    }
    if (node->op().infer(types_of(node->operands())) != types_of(node->results())) {
      fail("does not have the result types that its operands give");
    }
    for (const Graph* region : node->op().regions()) verify(*region);
    for (const Value* result : node->results()) uses[result] = 0;
  }
  for (const Value* output : graph.outputs()) {
    if (!uses.contains(output)) internal_error("an output is not defined in the graph");
  }
  for (const auto& [value, count] : uses) {
    if (value->users().size() != count) internal_error("a value's list of users is out of date");
  }
}

}  // namespace fuseline
