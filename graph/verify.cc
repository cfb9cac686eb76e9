#include "graph/verify.h"

#include "absl/container/flat_hash_map.h"

namespace fuseline {

void verify(const Graph& graph) {
  absl::flat_hash_map<const Value*, std::size_t> uses;  // Those that the walk has yet to meet.
  uses.reserve(graph.inputs().size() + graph.nodes().size());
  for (const Value* input : graph.inputs()) uses[input] = input->users().size();
  for (const Node* node : graph.nodes()) {
    const auto fail = [&](const char* fault) {
      internal_error(node->op().name(), " '", node->name(), "' ", fault);
    };
    for (const Value* operand : node->operands()) {
      const auto found = uses.find(operand);
      if (found == uses.end()) fail("uses a value that is not defined before it");
      --found->second;
    }
    if (node->op().infer(types_of(node->operands())) != types_of(node->results())) {
      fail("does not have the result types that its operands give");
    }
    for (const Graph* region : node->op().regions()) verify(*region);
    for (const Value* result : node->results()) uses[result] = result->users().size();
  }
  for (const Value* output : graph.outputs()) {
    if (!uses.contains(output)) internal_error("an output is not defined in the graph");
  }
  for (const auto& [value, count] : uses) {
    if (count != 0) internal_error("a value's list of users is out of date");
  }
}

}  // namespace fuseline
