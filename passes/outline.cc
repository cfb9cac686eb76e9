#include "passes/outline.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ops/source.h"

namespace fuseline {

Node* outline(Graph& graph, FusionKind kind, const std::vector<Node*>& members,
              const Values& results, Captures captures) {
  auto body = std::make_shared<Graph>();
  Values operands;
  absl::flat_hash_map<const Value*, Value*> inside;
  const auto import = [&](Value* value) {
    const Tensor* constant = constant_of(value);
    if (constant != nullptr && (captures == Captures::kAllConstants || constant->size() == 1)) {
      return body->add(Constant{*constant}, {})->result();
    }
    operands.push_back(value);
    std::string name = absl::StrCat("in", body->inputs().size());
    return value->is_weight_input() ? body->add_weight(std::move(name), value->type())
                                    : body->add_input(std::move(name), value->type());
  };

  for (const Node* member : members) {
    Values arguments;
    for (Value* operand : member->operands()) {
      if (!inside.contains(operand)) inside[operand] = import(operand);
      arguments.push_back(inside[operand]);
    }
    const Node* copy = body->add(member->op(), std::move(arguments), member->name());
    for (const Value* result : member->results()) inside[result] = copy->result(result->index());
  }
  for (const Value* result : results) {
    body->add_output(absl::StrCat("out", body->outputs().size()), inside.at(result));
  }
  body->tidy();

  Node* fusion =
      graph.add(Fusion{kind, std::move(body)}, std::move(operands), members.back()->name());
  for (Value* result : fusion->results()) graph.replace_uses(results[result->index()], result);
  return fusion;
}

void replace_body(Graph& graph, const Node& fusion, Graph body) {
  const Fusion op = {fusion.as<Fusion>()->kind, std::make_shared<Graph>(std::move(body))};
  for (Value* result : graph.add(op, fusion.operands(), fusion.name())->results()) {
    graph.replace_uses(fusion.result(result->index()), result);
  }
}

Values escaping_values(const std::vector<Node*>& members) {
  const absl::flat_hash_set<const Node*> inside(members.begin(), members.end());
  const auto is_outside = [&](const Node* user) { return !inside.contains(user); };
  Values escaping;
  for (const Node* member : members) {
    for (Value* result : member->results()) {
      if (result->is_output() || std::ranges::any_of(result->users(), is_outside)) {
        escaping.push_back(result);
      }
    }
  }
  return escaping;
}

}  // namespace fuseline
