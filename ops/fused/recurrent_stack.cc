#include "ops/fused/recurrent_stack.h"

#include <algorithm>

#include "graph/host_tensor.h"
#include "ops/contract.h"
#include "ops/movement.h"
#include "ops/source.h"
#include "ops/weights.h"

namespace fuseline {
namespace {

RecurrentStack::Head describe_head(const Node& matmul) {
  RecurrentStack::Head head = {matmul.result(), matmul.operand(1)};
  if (!head.result->is_output()) {
    const Node* sum = head.result->users().front();
    head.bias = sum->operand(sum->operand(0) == head.result ? 1 : 0);
    head.result = sum->result();
  }
  return head;
}

}  // namespace

RecurrentStack describe_recurrent_stack(const Graph& body) {
  RecurrentStack stack;
  for (const Node* node : body.nodes()) {
    if (node->as<Recurrent>() != nullptr) stack.layers.push_back(node);
    if (node->as<Contract>() != nullptr && !is_weight(node->result()))
      stack.head = describe_head(*node);
  }

  const Value* input = stack.layers.front()->operand(Recurrent::kInput);
  stack.input = {input};
  if (input->producer() != nullptr && swaps_time_and_batch(*input->producer()))
    stack.input = {input->source(), true};

  const Value* output = stack.layers.back()->result(Recurrent::kSequence);
  if (output->is_output()) stack.output = {output};
  for (const Node* user : output->users()) {
    if (swaps_time_and_batch(*user)) stack.output = {user->result(), true};
  }
  return stack;
}

bool is_zeros(const Value* value) {
  while (value->producer() != nullptr && only_moves(*value->producer()) &&
         value->producer()->operands().size() == 1) {
    value = value->source();
  }
  const Tensor* constant = constant_of(value);
  return constant != nullptr &&
         std::ranges::all_of(reals_of(*constant), [](double element) { return element == 0; });
}

bool swaps_time_and_batch(const Node& node) {
  const auto* transpose = node.as<Transpose>();
  return transpose != nullptr && transpose->permutation == std::vector{1, 0, 2};
}

}  // namespace fuseline
