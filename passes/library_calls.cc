#include <algorithm>

#include "ops/contract.h"
#include "ops/fused/library_call.h"
#include "ops/movement.h"
#include "ops/pointwise.h"
#include "ops/source.h"
#include "ops/strided_view.h"
#include "ops/weights.h"
#include "ops/window.h"
#include "passes/memory_plan.h"
#include "passes/outline.h"
#include "passes/passes.h"

namespace fuseline {
namespace {

// The axis of the result that a bias may run along, if `node` can take an epilogue.
std::optional<int> epilogue_axis(const Node& node) {
  const bool is_convolution = node.as<Convolution>() != nullptr;
  if (!is_convolution && !is_matmul_with_matrix(node)) return std::nullopt;
  const ElementType type = node.result()->element();
  if (!is_real(type) || type == ElementType::kFloat64) return std::nullopt;
  return is_convolution ? 1 : node.result()->rank() - 1;
}

Node* sole_pointwise_user(const Value* value, PointwiseKind kind) {
  if (!value->has_one_use() || value->is_output()) return nullptr;
  Node* user = value->users()[0];
  const auto* op = user->as<Pointwise>();
  return op != nullptr && op->kind == kind ? user : nullptr;
}

bool adds_bias(const Node& add, const Value* sums, int axis) {
  Shape expected(sums->rank(), 1);
  expected[axis] = sums->shape()[axis];
  return add.operand(add.operand(0) == sums ? 1 : 0)->shape() == expected;
}

std::vector<Node*> epilogue_chain(Node* anchor, int axis) {
  std::vector<Node*> chain = {anchor};
  Node* add = sole_pointwise_user(anchor->result(), PointwiseKind::kAdd);
  if (add != nullptr && adds_bias(*add, anchor->result(), axis)) chain.push_back(add);
  if (Node* relu = sole_pointwise_user(chain.back()->result(), PointwiseKind::kRelu)) {
    chain.push_back(relu);
  }
  return chain;
}

// It would move into the fusion's body, and libraries take only operands.
bool reads_a_scalar_constant(const Node* node) {
  return std::ranges::any_of(node->operands(),
                             [](const Value* operand) { return scalar_of(operand).has_value(); });
}

// Whether going through `view` does away with a copy. No kernel takes a negative stride.
bool saves_a_copy(const StridedView& view) {
  const auto goes = [&](const Node* node) {
    const auto* slice = node->as<Slice>();
    return (node->result() == view.base || node->result()->has_one_use()) &&
           (slice == nullptr || slice->step > 0);
  };
  return !is_weight(view.base) && std::ranges::all_of(view.nodes, goes) &&
         !std::ranges::all_of(view.nodes, [](const Node* node) { return is_free(*node); });
}

}  // namespace

void fuse_epilogues(Graph& graph, PassContext& /*context*/) {
  for (Node* node : std::vector(graph.nodes())) {
    const std::optional<int> axis = epilogue_axis(*node);
    if (!axis) continue;
    const std::vector<Node*> chain = epilogue_chain(node, *axis);
    Value* result = chain.back()->result();
    const bool goes_on =
        !result->is_output() && std::ranges::all_of(result->users(), [](const Node* user) {
          return is_elementwise(*user);
        });
    if (chain.size() > 1 && !goes_on && std::ranges::none_of(chain, reads_a_scalar_constant)) {
      outline(graph, kEpilogueFusion, chain, {result}, Captures::kScalarConstants);
    }
  }
}

void fuse_views(Graph& graph, PassContext& /*context*/) {
  for (Node* node : std::vector(graph.nodes())) {
    std::optional<LibraryCall> call = LibraryCall::of(*node);
    if (!call || !call->contract || !is_real(node->operand(0)->element()) ||
        is_weight(node->result()) || reads_a_scalar_constant(node)) {
      continue;
    }
    std::vector<Node*> members;
    Value* result = node->result();
    for (const int tensor : {0, 1, 2}) {
      const auto suits = [&](const StridedView& view) {
        StridedContract strided = *call->contract;
        strided.lay_out(tensor, view.strides);
        const bool moves_bias = tensor == 2 && call->bias && view.strides.back() != 1;
        return saves_a_copy(view) && !moves_bias && strided.as_matmul();
      };
      const StridedView view = tensor == 2
                                   ? view_for_writing(result, suits)
                                   : view_for_reading(node->operand(call->operands[tensor]), suits);
      call->contract->lay_out(tensor, view.strides);
      if (tensor == 2) {
        members.push_back(node);
        result = view.base;
      }
      members.insert(members.end(), view.nodes.begin(), view.nodes.end());
    }
    if (members.size() > 1) {
      outline(graph, kStridedFusion, members, {result}, Captures::kScalarConstants);
    }
  }
}

}  // namespace fuseline
