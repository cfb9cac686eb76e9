#include "runtime/cut.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "ops/random.h"
#include "ops/source.h"
#include "ops/symbols.h"
#include "ops/weights.h"

namespace fuseline {
namespace {

// A turn is the number of the stage in which a node runs.
constexpr int kBeforeAnyTurn = -1;

// Whether each part that reads the node's result has a copy of the node.
bool is_copied(const Node& node) {
  return node.as<SizeValue>() != nullptr || node.as<Iota>() != nullptr ||
         (node.results().size() == 1 && is_weight(node.result()));
}

bool is_small(const Value* value) {
  constexpr std::int64_t kMostElements = 64;
  return is_static(value->shape()) && element_count(value->shape()).constant() <= kMostElements;
}

class Cutter {
 public:
  explicit Cutter(const Graph& graph) : graph_(graph) {
    for (const Value* input : graph.inputs()) slots_[input] = cut_.slots++;
    find_first_turns();
    find_last_turns();
  }

  Cut cut() && {
    for (const Node* node : graph_.nodes()) {
      if (const auto turn = turns_.find(node); turn != turns_.end() && !is_copied(*node)) {
        copy_node(*node, drafts_[turn->second]);
      }
    }
    for (const Value* output : graph_.outputs()) {
      Draft& last = drafts_[last_turn_];
      last.part.graph.add_output(graph_.output_names()[last.part.graph.outputs().size()],
                                 value_in(last, output));
    }
    drafts_.try_emplace(last_turn_);
    std::vector<std::pair<Draft*, Value*>> sizes;
    for (const auto& [symbol, value] : graph_.computed_sizes()) {
      if (first_turn_of(value) == kBeforeAnyTurn) {
        cut_.formulas.push_back(formula_of(symbol, value));
        continue;
      }
      Draft& draft = drafts_[first_turn_of(value)];
      draft.part.sizes.push_back(symbol);
      sizes.emplace_back(&draft, value_in(draft, value));
    }
    for (const auto& [draft, value] : sizes) draft->part.graph.add_output("size", value);
    for (auto& [turn, draft] : drafts_) {
      draft.part.graph.tidy();
      cut_.stages.push_back(std::move(draft.part));
    }
    return std::move(cut_);
  }

 private:
  struct Draft {
    GraphPart part;
    absl::flat_hash_map<const Value*, Value*> copies;
  };

  [[nodiscard]] int first_turn_of(const Value* value) const {
    return value->producer() != nullptr ? first_turns_.at(value->producer()) : 0;
  }

  void find_first_turns() {
    std::map<std::string, const Value*> values;
    // A size that must be zero guards what follows, such as the branch that it stands for.
    std::set<const Node*> guards;
    for (const auto& [symbol, value] : graph_.computed_sizes()) {
      values[symbol] = value;
      if (std::ranges::count(graph_.assumptions(), 0 - Dim::symbol(symbol)) > 0) {
        guards.insert(value->producer());
      }
    }
    int unguarded = 0;
    for (const Node* node : graph_.nodes()) {
      int turn = kBeforeAnyTurn;
      for (const Value* operand : node->operands()) turn = std::max(turn, first_turn_of(operand));
      for (const std::string& symbol : symbols_of(*node)) {
        const auto found = values.find(symbol);
        if (found == values.end() || first_turn_of(found->second) == kBeforeAnyTurn) continue;
        turn = std::max(turn, first_turn_of(found->second) + 1);
      }
      const bool is_formula = turn == kBeforeAnyTurn && node->op().regions().empty() &&
                              !draws_random_numbers(*node) &&
                              std::ranges::all_of(node->results(), is_small);
      first_turns_[node] = is_formula ? turn : std::max(turn, unguarded);
      if (guards.contains(node) && !is_formula) unguarded = first_turns_[node] + 1;
    }
  }

  void find_last_turns() {
    const auto need_by = [&](const Value* value, int turn) {
      const Node* node = value->producer();
      if (node == nullptr) return;
      int& entry = turns_.try_emplace(node, turn).first->second;
      entry = std::min(entry, turn);
    };
    for (const auto& [symbol, value] : graph_.computed_sizes()) {
      const int turn = first_turn_of(value);
      if (turn == kBeforeAnyTurn) continue;
      need_by(value, turn);
      last_turn_ = std::max(last_turn_, turn + 1);
    }
    for (const Value* output : graph_.outputs()) need_by(output, last_turn_);
    for (const Node* node : std::views::reverse(graph_.nodes())) {
      if (!turns_.contains(node)) continue;
      for (const Value* operand : node->operands()) need_by(operand, turns_.at(node));
    }
  }

  void copy_node(const Node& node, Draft& draft) {
    Values operands;
    for (const Value* operand : node.operands()) operands.push_back(value_in(draft, operand));
    const Node* copy = draft.part.graph.add(node.op(), std::move(operands), node.name());
    for (const Value* result : node.results()) draft.copies[result] = copy->result(result->index());
  }

  // `value` as `draft` sees it: its own, a copy, or an input that an earlier stage gives.
  Value* value_in(Draft& draft, const Value* value) {
    if (draft.copies.contains(value)) return draft.copies.at(value);
    const Node* node = value->producer();
    if (node != nullptr && is_copied(*node)) {
      copy_node(*node, draft);
      return draft.copies.at(value);
    }
    if (slots_.try_emplace(value, cut_.slots).second) {
      Draft& source = drafts_.at(turns_.at(node));
      source.part.graph.add_output(node->name(), source.copies.at(value));
      source.part.outputs.push_back(cut_.slots++);
    }
    draft.part.inputs.push_back(slots_.at(value));
    const std::string& name = node != nullptr ? node->name() : graph_.input_names()[value->index()];
    Graph& graph = draft.part.graph;
    return draft.copies[value] = value->is_weight_input() ? graph.add_weight(name, value->type())
                                                          : graph.add_input(name, value->type());
  }

  static GraphPart formula_of(const std::string& symbol, const Value* value) {
    Draft draft = {{.sizes = {symbol}}};
    std::vector<const Node*> path = {value->producer()};
    while (!path.empty()) {
      const Node& node = *path.back();
      Values operands;
      for (const Value* operand : node.operands()) {
        if (!draft.copies.contains(operand)) break;
        operands.push_back(draft.copies.at(operand));
      }
      if (operands.size() < node.operands().size()) {
        path.push_back(node.operands()[operands.size()]->producer());
        continue;
      }
      const Node* copy = draft.part.graph.add(node.op(), std::move(operands), node.name());
      for (const Value* made : node.results()) draft.copies[made] = copy->result(made->index());
      path.pop_back();
    }
    draft.part.graph.add_output(symbol, draft.copies.at(value));
    return std::move(draft.part);
  }

  const Graph& graph_;
  Cut cut_;
  std::map<int, Draft> drafts_;  // By their turns.
  int last_turn_ = 0;
  absl::flat_hash_map<const Node*, int> first_turns_;
  absl::flat_hash_map<const Node*, int> turns_;  // Of the nodes that a stage needs.
  absl::flat_hash_map<const Value*, int> slots_;
};

}  // namespace

Cut cut_at_computed_sizes(const Graph& graph) { return Cutter(graph).cut(); }

}  // namespace fuseline
