#include "passes/rewrite.h"

namespace fuseline {
namespace {

// How often the rules may come back to one place in the graph.
constexpr int kMostRounds = 100;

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

[[noreturn]] void fail_to_converge() { internal_error("the rewrite rules do not converge"); }

// Visits each node in order. The nodes that a rewrite adds come next, before their users.
bool sweep(std::span<const Rule> rules, Graph& graph, PassContext& context) {
  struct Visit {
    Node* node;
    std::int64_t depth;  // How many rewrites, each of the last one's result, made the node.
  };
  std::vector<Visit> pending;
  const auto queue_from = [&](std::int64_t first, std::int64_t depth) {
    for (auto i = std::ssize(graph.nodes()); i > first; --i) {
      pending.push_back({graph.nodes()[i - 1], depth});
    }
  };
  // Rules may work their way up the whole graph. Any deeper, they are going round in a circle.
  const std::int64_t deepest = std::ssize(graph.nodes()) + kMostRounds;
  queue_from(0, 0);
  bool changed = false;
  while (!pending.empty()) {
    const auto [node, depth] = pending.back();
    pending.pop_back();
    const auto known = std::ssize(graph.nodes());
    if (!rewrite_node(rules, node, graph, context)) continue;
    if (depth == deepest) fail_to_converge();
    changed = true;
    queue_from(known, depth + 1);
  }
  graph.tidy();
  return changed;
}

}  // namespace

void apply_rules(std::span<const Rule> rules, Graph& graph, PassContext& context) {
  for (int count = 0; sweep(rules, graph, context); ++count) {
    if (count == kMostRounds) fail_to_converge();
  }
}

// The nodes of an expansion join the end of the list, and so get their turn.
void expand_ops(Graph& graph, PassContext& context) {
  for (std::size_t i = 0; i < graph.nodes().size(); ++i) {
    const Node& node = *graph.nodes()[i];
    if (!node.op().has_expansion() || context.capabilities.has_kernel(node)) continue;
    Builder builder(graph, node.name());
    const Values results = node.op().expand(builder, node.operands());
    for (Value* result : node.results()) graph.replace_uses(result, results.at(result->index()));
  }
}

}  // namespace fuseline
