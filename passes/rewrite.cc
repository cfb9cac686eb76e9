#include "passes/rewrite.h"

namespace fuseline {
namespace {

// Tries the rules on `node`, and says whether one fired.
bool rewrite_node(std::span<const Rule> rules, Node* node, Graph& graph, PassContext& context) {
  if (node->results().size() != 1 || !node->is_used()) return false;
  Builder builder(graph, node->name());
  for (const Rule rule : rules) {
    Value* replacement = rule(node->result(), builder, context);
    if (replacement == nullptr || replacement == node->result()) continue;
    graph.replace_uses(node->result(), replacement);
    graph.release_if_unused(node);
    return true;
  }
  return false;
}

// Visits each node in order. The nodes that a rewrite adds come next, before their users.
bool sweep(std::span<const Rule> rules, Graph& graph, PassContext& context) {
  std::vector<Node*> pending(graph.nodes().rbegin(), graph.nodes().rend());
  bool changed = false;
  while (!pending.empty()) {
    Node* node = pending.back();
    pending.pop_back();
    const auto known = std::ssize(graph.nodes());
    if (!rewrite_node(rules, node, graph, context)) continue;
    changed = true;
    pending.insert(pending.end(), graph.nodes().rbegin(), graph.nodes().rend() - known);
  }
  graph.tidy();
  return changed;
}

}  // namespace

void apply_rules(std::span<const Rule> rules, Graph& graph, PassContext& context) {
  constexpr int kMostSweeps = 100;
  for (int count = 0; sweep(rules, graph, context); ++count) {
    if (count == kMostSweeps) internal_error("the rewrite rules do not converge");
  }
}

}  // namespace fuseline
