#include "ops/builder.h"

#include <algorithm>
#include <set>

#include "graph/host_tensor.h"
#include "graph/interpret.h"
#include "ops/contract.h"
#include "ops/division.h"
#include "ops/movement.h"
#include "ops/shared_copy.h"
#include "ops/source.h"

namespace fuseline {

bool is_foldable(const Op& op, const Values& operands) {
  constexpr std::int64_t kMostGrowth = 1 << 18;  // Elements.
  if (op.as<Constant>() != nullptr || op.as<SizeValue>() != nullptr || !op.regions().empty() ||
      op.traits().is_costly) {
    return false;
  }
  if (const auto* slice = op.as<Slice>(); slice != nullptr && !slice->start.is_constant()) {
    return false;
  }
  if (!std::ranges::all_of(operands, constant_of)) return false;
  // It must fail only a call that reaches it.
  if (op.as<CheckedDivisor>() != nullptr && may_divide_by_zero(PointwiseKind::kDiv, operands[0])) {
    return false;
  }
  std::int64_t budget = kMostGrowth;
  std::set<const void*> counted;
  for (const Value* operand : operands) {
    const Tensor& tensor = *constant_of(operand);
    if (counted.insert(tensor.data()).second) budget += tensor.size();
  }
  return std::ranges::all_of(op.infer(types_of(operands)), [&](const Type& type) {
    return is_static(type.shape) && element_count(type.shape).constant() <= budget;
  });
}

Values Builder::emit_all(const Op& op, Values operands) {
  if (!is_foldable(op, operands)) return graph_.add(op, std::move(operands), name_)->results();

  std::vector<Tensor> tensors;
  for (const Value* operand : operands) tensors.push_back(*constant_of(operand));
  const Types types = op.infer(types_of(operands));
  if (op.as<Reshape>() != nullptr) {
    return {constant(reshaped(tensors[0], evaluate(types[0].shape, {})))};
  }
  Values results;
  for (const Tensor& result : interpret(op, tensors, types, {})) {
    results.push_back(constant(shared_copy(result)));
  }
  return results;
}

Value* Builder::constant(Tensor value) {
  return graph_.add(Constant{std::move(value)}, {})->result();
}

Value* Builder::scalar(ElementType type, double value) {
  return constant(tensor_of_reals(type, {}, {&value, 1}));
}

Value* Builder::size(const Dim& size) {
  if (!size.is_constant()) return emit(SizeValue{size}, {});
  const std::int64_t value = size.constant();
  return constant(tensor_of_integers(ElementType::kInt64, {}, {&value, 1}));
}

Value* Builder::pointwise(PointwiseKind kind, Values operands) {
  int rank = 0;
  for (const Value* operand : operands) rank = std::max(rank, operand->rank());
  for (Value*& operand : operands) operand = with_rank(operand, rank);
  if (operands.size() == 2 && may_divide_by_zero(kind, operands[1])) {
    const Dim quotients = element_count(broadcast_shape(types_of(operands)));
    operands[1] = emit(CheckedDivisor{quotients}, {operands[1]});
  }
  return emit(Pointwise{kind}, std::move(operands));
}

Value* Builder::cast(Value* x, ElementType to) {
  return x->element() == to ? x : emit(Cast{to}, {x});
}

Value* Builder::reshape(Value* x, Shape shape) {
  if (x->shape() == shape) return x;
  const Dim excess = element_count(shape) - element_count(x->shape());
  Value* result = emit(Reshape{std::move(shape)}, {x});
  graph_.assume_nonnegative(excess);
  graph_.assume_nonnegative(0 - excess);
  return result;
}

Value* Builder::slice(Value* x, int axis, const Dim& start, const Dim& size, std::int64_t step) {
  require_axis(axis, x->rank());
  const Dim& extent = x->shape()[axis];
  if (start == 0 && step == 1 && size == extent) return x;
  Value* result = emit(Slice{axis, start, size, step}, {x});
  if (size != 0) {
    const Dim last = start + (size - 1) * step;
    graph_.assume_nonnegative(size);
    graph_.assume_nonnegative(step > 0 ? start : last);
    graph_.assume_nonnegative(extent - 1 - (step > 0 ? last : start));
  }
  return result;
}

Value* Builder::with_rank(Value* x, int rank) {
  if (x->rank() > rank) invalid(x->type().to_string(), " has more than ", rank, " axes");
  Shape shape = x->shape();
  shape.insert(shape.begin(), rank - x->rank(), 1);
  return reshape(x, std::move(shape));
}

Value* Builder::broadcast(Value* x, Shape shape) {
  x = with_rank(x, static_cast<int>(shape.size()));
  return x->shape() == shape ? x : emit(Broadcast{std::move(shape)}, {x});
}

Value* Builder::transpose(Value* x, std::vector<int> permutation) {
  if (permutation == identity_permutation(x->rank())) return x;
  return emit(Transpose{std::move(permutation)}, {x});
}

Value* Builder::concat(Values parts, int axis) {
  return parts.size() == 1 ? parts[0] : emit(Concat{axis}, std::move(parts));
}

Value* Builder::reduce(ReduceKind kind, Value* x, std::vector<int> axes) {
  std::ranges::sort(axes);
  return emit(Reduce{kind, std::move(axes)}, {x});
}

Value* Builder::project(Value* x, Value* weight) {
  require_axis(0, x->rank());
  return emit(row_matmul(x->rank()), {x, weight});
}

Graph graph_of(const Node& node, const Expansion& expand) {
  Graph graph;
  Builder builder(graph, node.name());
  Values operands;
  for (const Value* operand : node.operands()) {
    Value* input = graph.add_input(absl::StrCat("in", operands.size()), operand->type());
    const Tensor* constant = constant_of(operand);
    operands.push_back(constant != nullptr ? builder.constant(*constant) : input);
  }
  for (Value* result : expand(builder, std::move(operands))) {
    graph.add_output(absl::StrCat("out", graph.outputs().size()), result);
  }
  graph.tidy();
  return graph;
}

Graph expansion_of(const Node& node) {
  return graph_of(node, std::bind_front(&Op::expand, node.op()));
}

}  // namespace fuseline
