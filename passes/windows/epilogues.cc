#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "passes/outline.h"
#include "passes/passes.h"
#include "passes/windows/body.h"

namespace fuseline {
namespace {

// A BatchNorm, a residual and a spelled-out activation, with their casts. Kernels unroll all of it.
constexpr std::size_t kLongestWindowEpilogue = 24;

// Counted from 1. A node that is newer than the count has position 0.
using NodePositions = absl::flat_hash_map<const Node*, int>;

Node* first_user_outside(const std::vector<Node*>& members, NodePositions& positions) {
  std::vector<Node*> users;
  for (const Value* value : escaping_values(members)) {
    std::ranges::copy_if(value->users(), std::back_inserter(users),
                         [&](const Node* user) { return std::ranges::count(members, user) == 0; });
  }
  if (users.empty()) return nullptr;
  return std::ranges::min(users, {}, [&](const Node* user) { return positions[user]; });
}

bool suits_window_epilogue(const Node& node, const Value* sums) {
  return is_elementwise(node) && std::ranges::all_of(node.operands(), [&](const Value* operand) {
           return spread_over(operand, sums).has_value();
         });
}

// `fusion`, and the longest run of the ops after it that leaves one value, no wider than its own.
std::vector<Node*> with_window_epilogue(Node* fusion, NodePositions& positions) {
  const Value* sums = fusion->result();
  std::vector<Node*> members = {fusion};
  std::size_t kept = 1;
  while (members.size() <= kLongestWindowEpilogue) {
    Node* next = first_user_outside(members, positions);
    if (next == nullptr || !suits_window_epilogue(*next, sums)) break;
    members.push_back(next);
    const bool widens = size_of(next->result()->element()) > size_of(sums->element());
    if (escaping_values(members).size() == 1 && (!widens || next->result()->is_output())) {
      kept = members.size();
    }
  }
  members.resize(kept);
  return members;
}

}  // namespace

void fuse_window_epilogues(Graph& graph, PassContext& context) {
  NodePositions positions;
  std::vector<Node*> fusions;
  for (int position = 0; Node* node : graph.nodes()) {
    positions[node] = ++position;
    const Graph* body = fusion_body(*node, kWindowFusion);
    if (body != nullptr && context.capabilities.channels_last(*WindowBody(*body).anchor) ==
                               ChannelsLast::kWithEpilogue) {
      fusions.push_back(node);
    }
  }
  for (Node* fusion : fusions) {
    const std::vector<Node*> chain = with_window_epilogue(fusion, positions);
    if (chain.size() == 1) continue;
    const auto known = std::ssize(graph.nodes());
    const Graph& body = *fusion_body(*fusion, kWindowFusion);
    graph.replace_uses(fusion->result(), graph.inline_graph(body, fusion->operands())[0]);
    std::vector<Node*> members(graph.nodes().begin() + known, graph.nodes().end());
    members.insert(members.end(), chain.begin() + 1, chain.end());
    outline(graph, kWindowFusion, members, {chain.back()->result()}, Captures::kScalarConstants);
    graph.release_if_unused(chain.back());
    graph.release_if_unused(fusion);
  }
}

}  // namespace fuseline
