#include "graph/graph.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"

namespace fuseline {
namespace {

template <class List>
List take_all(List& list) {
  List taken = list;
  list.clear();
  return taken;
}

void erase_one(Users& users, const Node* user) { users.erase(std::ranges::find(users, user)); }

}  // namespace

Types types_of(const Values& values) {
  Types types;
  types.reserve(values.size());
  for (const Value* value : values) types.push_back(value->type());
  return types;
}

bool Node::is_used() const { return std::ranges::any_of(results_, &Value::is_used); }

Value* Graph::add_input(std::string name, Type type) {
  input_storage_.emplace_back(
      new Value(std::move(type), nullptr, static_cast<int>(inputs_.size())));
  input_names_.push_back(std::move(name));
  return inputs_.emplace_back(input_storage_.back().get());
}

Value* Graph::add_weight(std::string name, Type type) {
  if (!is_static(type.shape)) invalid("weight '", name, "' is ", type.to_string(), ", not fixed");
  Value* weight = add_input(std::move(name), std::move(type));
  weight->is_weight_input_ = true;
  return weight;
}

void Graph::add_output(std::string name, Value* value) {
  ++edits_;
  output_names_.push_back(std::move(name));
  outputs_.push_back(value);
  ++value->output_uses_;
}

Node* Graph::add(Op op, Values operands, std::string name) {
  ++edits_;
  Types types = op.infer(types_of(operands));
  Node* node =
      node_storage_.emplace_back(new Node(std::move(op), std::move(operands), std::move(name)))
          .get();
  node->storage_.reserve(types.size());
  for (Type& type : types) {
    node->storage_.push_back(Value(std::move(type), node, static_cast<int>(node->results_.size())));
    node->results_.push_back(&node->storage_.back());
  }
  for (Value* operand : node->operands_) operand->users_.push_back(node);
  return nodes_.emplace_back(node);
}

void Graph::add_computed_size(std::string symbol, Value* value) {
  ++edits_;
  computed_sizes_.push_back({std::move(symbol), value});
  ++value->output_uses_;
}

void Graph::assume_nonnegative(const Dim& size) {
  if (!size.is_nonnegative() && std::ranges::find(assumptions_, size) == assumptions_.end()) {
    assumptions_.push_back(size);
  }
}

void Graph::replace_uses(Value* from, Value* to, const Node* except) {
  if (from == to) return;
  ++edits_;
  if (from->type() != to->type()) {
    internal_error("cannot replace ", from->type().to_string(), " by ", to->type().to_string());
  }
  for (Node* user : take_all(from->users_)) {
    Value* used = user == except ? from : to;
    *std::ranges::find(user->operands_, from) = used;
    used->users_.push_back(user);
  }
  if (from->is_output()) {
    std::ranges::replace(outputs_, from, to);
    for (ComputedSize& size : computed_sizes_) size.value = size.value == from ? to : size.value;
  }
  to->output_uses_ += std::exchange(from->output_uses_, 0);
}

void Graph::replace_last_input(Value* value) {
  replace_uses(inputs_.back(), value);
  inputs_.pop_back();
  input_names_.pop_back();
}

void Graph::set_operand(Node* node, int index, Value* value) {
  ++edits_;
  erase_one(node->operand(index)->users_, node);
  node->operands_[index] = value;
  value->users_.push_back(node);
}

void Graph::keep_outputs(std::span<const int> positions) {
  ++edits_;
  const Values outputs = take_all(outputs_);
  const std::vector<std::string> names = take_all(output_names_);
  for (Value* output : outputs) --output->output_uses_;
  for (const int position : positions) add_output(names.at(position), outputs.at(position));
}

void Graph::release_if_unused(Node* node) {
  std::vector<Node*> pending = {node};
  while (!pending.empty()) {
    Node* candidate = pending.back();
    pending.pop_back();
    if (candidate == nullptr || candidate->is_used()) continue;
    for (Value* operand : take_all(candidate->operands_)) {
      erase_one(operand->users_, candidate);
      pending.push_back(operand->producer_);
    }
  }
}

// Iterative, as graphs can be deep. It visits each node once: a large graph outgrows the cache.
void Graph::tidy() {
  if (edits_when_tidied_ == edits_) return;
  const std::int64_t entered = ++last_mark_;
  const std::int64_t finished = ++last_mark_;
  std::vector<std::pair<Node*, int>> path;  // Each node with its next operand.
  const auto enter = [&](const Value* value) {
    Node* node = value->producer();
    if (node == nullptr || node->mark_ == finished) return;
    if (std::exchange(node->mark_, entered) == entered) {
      internal_error("the graph has a cycle through '", node->name(), "'");
    }
    path.emplace_back(node, 0);
  };
  const auto finish = [&](Node* node) {
    node->mark_ = finished;
    for (Value* result : node->results_) result->users_.clear();
    for (Value* operand : node->operands_) operand->users_.push_back(node);
    nodes_.push_back(node);
  };
  const auto walk_from = [&](const Value* root) {
    enter(root);
    while (!path.empty()) {
      auto& [node, next] = path.back();
      if (next < std::ssize(node->operands())) {
        enter(node->operand(next++));
      } else {
        finish(node);
        path.pop_back();
      }
    }
  };
  nodes_.clear();
  for (Value* input : inputs_) input->users_.clear();
  for (const ComputedSize& size : computed_sizes_) walk_from(size.value);
  for (const Value* output : outputs_) walk_from(output);
  std::erase_if(node_storage_, [&](const auto& node) { return node->mark_ != finished; });
  edits_when_tidied_ = edits_;
}

Values Graph::inline_graph(const Graph& other, const Values& arguments) {
  absl::flat_hash_map<const Value*, Value*> copies;
  const auto bind = [&](const Values& originals, const Values& values) {
    for (std::size_t i = 0; i < originals.size(); ++i) copies[originals[i]] = values.at(i);
  };
  const auto copies_of = [&](Values values) {
    for (Value*& value : values) value = copies.at(value);
    return values;
  };
  bind(other.inputs_, arguments);
  for (const Node* node : other.nodes_) {
    bind(node->results_, add(node->op_, copies_of(node->operands_), node->name_)->results_);
  }
  for (const Dim& size : other.assumptions_) assume_nonnegative(size);
  for (const auto& [symbol, value] : other.computed_sizes_) {
    add_computed_size(symbol, copies.at(value));
  }
  return copies_of(other.outputs_);
}

Graph Graph::clone() const {
  Graph copy;
  for (const Value* input : inputs_) {
    copy.add_input(input_names_[input->index()], input->type())->is_weight_input_ =
        input->is_weight_input_;
  }
  const Values outputs = copy.inline_graph(*this, copy.inputs_);
  for (std::size_t i = 0; i < outputs.size(); ++i) copy.add_output(output_names_[i], outputs[i]);
  return copy;
}

}  // namespace fuseline
