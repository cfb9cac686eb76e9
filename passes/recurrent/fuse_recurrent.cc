#include <algorithm>
#include <unordered_set>

#include "ops/builder.h"
#include "ops/contract.h"
#include "ops/fused/recurrent_stack.h"
#include "ops/movement.h"
#include "ops/weights.h"
#include "passes/outline.h"
#include "passes/passes.h"

namespace fuseline {
namespace {

// Each layer's states are parameters of the kernel.
constexpr std::size_t kMaxStackDepth = 16;

const Recurrent& op_of(const Node& layer) { return *layer.as<Recurrent>(); }
const Dim& hidden_size(const Node& layer) {
  return layer.operand(Recurrent::kStateWeights)->shape()[2];
}

bool ends_on_final_state(const Node& layer) {
  return op_of(layer).direction == Direction::kForward && !op_of(layer).has_lengths;
}

void replace_and_release(Graph& graph, Value* from, Value* to) {
  graph.replace_uses(from, to);
  graph.release_if_unused(from->producer());
}

// Whether `node` slices the last step from `view`: a sequence, its Transpose or a Reshape of it.
bool slices_last_step(const Node& node, const Value* view, const Dim& steps) {
  const auto* slice = node.as<Slice>();
  if (slice == nullptr || view->shape()[slice->axis] != steps) return false;
  const bool is_time = view->defined_by<Transpose>() != nullptr
                           ? slice->axis == 1
                           : element_count(std::span(view->shape()).first(slice->axis)) == 1;
  return is_time && slice->size == 1 && slice->start == steps - 1;
}

void read_last_step_from_state(Graph& graph, const Node& layer) {
  Value* sequence = layer.result(Recurrent::kSequence);
  Values views = {sequence};
  for (const Node* user : sequence->users()) {
    if (swaps_time_and_batch(*user) || user->as<Reshape>() != nullptr) {
      views.push_back(user->result());
    }
  }
  for (const Value* view : views) {
    for (const Node* user : Users(view->users())) {
      if (!slices_last_step(*user, view, sequence->shape()[0])) continue;
      Builder builder(graph, user->name());
      replace_and_release(
          graph, user->result(),
          builder.reshape(layer.result(Recurrent::kFinalHidden), user->result()->shape()));
    }
  }
}

// Why `layer` is left to the general kernel, or null.
const char* obstacle_to_fusing(const Node& layer) {
  Recurrent op = op_of(layer);
  op.has_lengths = false;
  if (!op.is_plain()) return "it has clip, peepholes, coupled gates or unusual activations";
  if (op.resets_first()) return "the reset gate comes before the state's matmul";
  if (layer.result()->element() == ElementType::kFloat64) return "it is float64";
  for (const int index : {Recurrent::kInputWeights, Recurrent::kStateWeights, Recurrent::kBias}) {
    const Value* weights = layer.operand(index);
    if (!is_weight(weights) && (index != Recurrent::kBias || !is_zeros(weights))) {
      return "a matrix or the bias is not a weight";
    }
    if (element_count(weights->shape()) == 0) return "a weight is empty";
  }
  return nullptr;
}

bool depends_on_any(Values pending, const std::vector<Node*>& nodes) {
  std::unordered_set<const Node*> seen = {nullptr};
  while (!pending.empty()) {
    const Node* producer = pending.back()->producer();
    pending.pop_back();
    if (std::ranges::find(nodes, producer) != nodes.end()) return true;
    if (!seen.insert(producer).second) continue;
    pending.insert(pending.end(), producer->operands().begin(), producer->operands().end());
  }
  return false;
}

// Why `next`, which reads the sequence of the last of `layers`, cannot join them, or null.
const char* obstacle_to_stacking(const std::vector<Node*>& layers, const Node& next) {
  const Node& last = *layers.back();
  const Recurrent& op = op_of(last);
  if (op.direction == Direction::kBoth) {
    return "a bidirectional layer must end before the next starts";
  }
  if (op.cell != op_of(next).cell || op.direction != op_of(next).direction ||
      hidden_size(last) != hidden_size(next) || op.gate_positions != op_of(next).gate_positions) {
    return "the cell, direction, hidden size or order of gates differs";
  }
  if (op.has_lengths != op_of(next).has_lengths ||
      (op.has_lengths && last.operands().back() != next.operands().back())) {
    return "the sequence lengths differ";
  }
  if (!last.result(Recurrent::kSequence)->has_one_use()) return "its input is also used elsewhere";
  if (depends_on_any({next.operands().begin() + 1, next.operands().end()}, layers)) {
    return "its initial state comes from an earlier layer";
  }
  return layers.size() < kMaxStackDepth ? nullptr : "the stack is full";
}

void extend_stack(std::vector<Node*>& layers, PassContext& context) {
  const Value* sequence = layers.back()->result(Recurrent::kSequence);
  for (Node* user : sequence->users()) {
    if (user->as<Recurrent>() == nullptr || user->operand(Recurrent::kInput) != sequence ||
        obstacle_to_fusing(*user) != nullptr) {
      continue;
    }
    if (const char* obstacle = obstacle_to_stacking(layers, *user)) {
      context.remark(*user, absl::StrCat("not stacked on the layer before: ", obstacle));
    } else {
      layers.push_back(user);
      extend_stack(layers, context);
      return;
    }
  }
}

// A matmul of the rows of `state`, or of a Reshape of it, with a weight matrix.
Node* find_matmul_of(const Value* state, const Dim& hidden) {
  for (Node* user : state->users()) {
    if (user->as<Reshape>() != nullptr) {
      if (Node* matmul = find_matmul_of(user->result(), hidden)) return matmul;
    }
    const auto* op = user->as<Contract>();
    if (op != nullptr && !op->is_scaled() && !op->result_type && op->rhs.size() == 2 &&
        is_weight(user->operand(1)) && state->shape().back() == hidden &&
        op->summed() == std::string{op->lhs.back()} &&
        op->result == op->lhs.substr(0, op->lhs.size() - 1) + op->rhs_free() &&
        op->batch().empty()) {
      return user;
    }
  }
  return nullptr;
}

// The weight with one element a column that is added to `matmul`, if that is its only use.
Value* bias_added_to(const Value* matmul) {
  if (!matmul->has_one_use() || matmul->is_output()) return nullptr;
  const Node* sum = matmul->users().front();
  if (!is_pointwise(sum->result(), PointwiseKind::kAdd) ||
      sum->result()->type() != matmul->type()) {
    return nullptr;
  }
  Value* bias = sum->operand(sum->operand(0) == matmul ? 1 : 0);
  const Dim& width = matmul->shape().back();
  const bool is_row = bias->shape().back() == width && element_count(bias->shape()) == width;
  return is_weight(bias) && is_row ? bias : nullptr;
}

// Rebuilds a small Linear on the layer's last step in the one form that a stack's body has, and
// adds its nodes to `members`.
void add_head(Graph& graph, const Node& layer, std::vector<Node*>& members, PassContext& context) {
  Value* state = layer.result(Recurrent::kFinalHidden);
  const Value* sequence = layer.result(Recurrent::kSequence);
  const Dim& hidden = hidden_size(layer);
  const Node* matmul = find_matmul_of(state, hidden);
  if (matmul == nullptr && sequence->shape()[0] == 1) matmul = find_matmul_of(sequence, hidden);
  if (matmul == nullptr) return;
  const std::int64_t width = matmul->result()->shape().back().constant();
  if (width == 0 || width > std::max<std::int64_t>(hidden.constant() / 2, 16)) {
    context.remark(*matmul, "not fused into the recurrent stack: it has too many columns");
    return;
  }

  Builder builder(graph, matmul->name());
  const auto append = [&](const Op& op, Values operands) {
    members.push_back(graph.add(op, std::move(operands), matmul->name()));
    return members.back()->result();
  };
  const Contract& op = *matmul->as<Contract>();
  Value* weights = matmul->operand(1);
  if (op.rhs.back() == op.lhs.back()) weights = builder.transpose(weights, {1, 0});
  Value* rows = append(Reshape{{state->shape()[1], hidden}}, {state});
  Value* head = append(row_matmul(2), {rows, weights});
  Value* replaced = matmul->result();
  if (Value* bias = bias_added_to(replaced)) {
    head = append(Pointwise{PointwiseKind::kAdd}, {head, builder.reshape(bias, {1, width})});
    replaced = replaced->users().front()->result();
  }
  replace_and_release(graph, replaced, builder.reshape(head, replaced->shape()));
}

// Gives each bias and initial state of zeros a Broadcast of its own, so that none is read.
std::vector<Node*> isolate_zeros(Graph& graph, const std::vector<Node*>& layers) {
  std::vector<Node*> broadcasts;
  for (Node* layer : layers) {
    Builder builder(graph, layer->name());
    const int end = Recurrent::kHidden + state_count(op_of(*layer).cell);
    for (int index = Recurrent::kBias; index < end; ++index) {
      const Value* operand = layer->operand(index);
      if (!is_zeros(operand)) continue;
      Value* zero = builder.with_rank(builder.scalar(operand->element(), 0), operand->rank());
      broadcasts.push_back(graph.add(Broadcast{operand->shape()}, {zero}, layer->name()));
      graph.set_operand(layer, index, broadcasts.back()->result());
    }
  }
  return broadcasts;
}

// The matrices and biases of a stack's layers and head, but for biases of zeros.
Values weights_of(const std::vector<Node*>& stack) {
  Values weights;
  for (const Node* node : stack) {
    const std::span operands = std::span(node->operands()).subspan(1);
    for (Value* operand : node->as<Recurrent>() != nullptr ? operands.first(3) : operands) {
      const bool is_layer_bias = node->as<Recurrent>() != nullptr && operand->rank() == 2;
      if (!is_layer_bias || !is_zeros(operand)) weights.push_back(operand);
    }
  }
  return weights;
}

void outline_stack(Graph& graph, const std::vector<Node*>& layers, bool may_have_head,
                   PassContext& context) {
  const Node& last = *layers.back();
  std::vector<Node*> producers = layers;
  if (may_have_head && ends_on_final_state(last)) add_head(graph, last, producers, context);
  const Value* sequence = last.result(Recurrent::kSequence);
  if (sequence->has_one_use() && !sequence->is_output() &&
      swaps_time_and_batch(*sequence->users().front())) {
    producers.push_back(sequence->users().front());
  }
  const Values results = escaping_values(producers);

  std::vector<Node*> members = live_weight_nodes(weights_of(producers));
  std::ranges::copy(isolate_zeros(graph, layers), std::back_inserter(members));
  Node* source = layers.front()->operand(Recurrent::kInput)->producer();
  if (source != nullptr && swaps_time_and_batch(*source) && !is_weight(source->result()) &&
      std::ranges::all_of(layers, [&](const Node* layer) {
        return std::ranges::count(layer->operands(), source->result()) ==
               (layer == layers.front() ? 1 : 0);
      })) {
    members.push_back(source);
  }
  members.insert(members.end(), producers.begin(), producers.end());
  outline(graph, kRecurrentFusion, members, results, Captures::kAllConstants);
}

std::vector<Node*> recurrent_layers(const Graph& graph) {
  std::vector<Node*> layers;
  std::ranges::copy_if(graph.nodes(), std::back_inserter(layers), &Node::as<Recurrent>);
  return layers;
}

}  // namespace

void read_final_states(Graph& graph, PassContext& /*context*/) {
  for (const Node* layer : recurrent_layers(graph)) {
    if (ends_on_final_state(*layer)) read_last_step_from_state(graph, *layer);
  }
}

void fuse_recurrent(Graph& graph, PassContext& context) {
  std::unordered_set<const Node*> fused;
  for (Node* first : recurrent_layers(graph)) {
    if (fused.contains(first)) continue;
    if (const char* obstacle = obstacle_to_fusing(*first)) {
      context.remark(*first, absl::StrCat("not fused: ", obstacle));
      continue;
    }
    std::vector<Node*> layers = {first};
    const bool fits = context.capabilities.stacks_recurrent_layers(hidden_size(*first).constant(),
                                                                   first->result()->element());
    if (fits) extend_stack(layers, context);
    fused.insert(layers.begin(), layers.end());
    outline_stack(graph, layers, fits, context);
  }
}

}  // namespace fuseline
