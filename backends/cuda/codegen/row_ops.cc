#include "backends/cuda/codegen/loop_nest.h"
#include "ops/builder.h"

namespace fuseline::cuda {
namespace {

Value* reduce_row(Builder& builder, ReduceKind kind, Value* x) {
  return builder.reduce(kind, x, {x->rank() - 1});
}

// The mean of the centred values is the rounding error of the first mean. Taking it off as well
// keeps a row exact whose mean dwarfs its spread.
Value* expand_normalize(Builder& builder, const Normalize& op, Value* x) {
  const auto mean = [&](Value* value) { return reduce_row(builder, ReduceKind::kMean, value); };
  const auto number = [&](double value) { return builder.scalar(x->element(), value); };
  if (op.centered) x = builder.sub(x, mean(x));
  Value* variance = mean(builder.mul(x, x));
  if (op.centered) {
    Value* error = mean(x);
    x = builder.sub(x, error);
    variance =
        builder.pointwise(PointwiseKind::kRelu, {builder.sub(variance, builder.mul(error, error))});
  }
  Value* deviation =
      builder.pointwise(PointwiseKind::kSqrt, {builder.add(variance, number(op.epsilon))});
  return builder.mul(x, builder.div(number(1), deviation));
}

Value* expand_softmax(Builder& builder, const Softmax& op, Value* x) {
  Value* shifted = builder.sub(x, reduce_row(builder, ReduceKind::kMax, x));
  Value* weights = builder.pointwise(PointwiseKind::kExp, {shifted});
  Value* sum = reduce_row(builder, ReduceKind::kSum, weights);
  if (op.logarithm) return builder.sub(shifted, builder.pointwise(PointwiseKind::kLog, {sum}));
  return builder.mul(weights, builder.div(builder.scalar(x->element(), 1), sum));
}

}  // namespace

Graph expand_row_ops(const Graph& body) {
  Graph graph = body.clone();
  Builder builder(graph);
  for (const Node* node : std::vector(graph.nodes())) {
    const auto* normalize = node->as<Normalize>();
    const auto* softmax = node->as<Softmax>();
    if (normalize == nullptr && softmax == nullptr) continue;
    const ElementType type = node->result()->element();
    Value* x = builder.cast(node->operand(0), is_half(type) ? ElementType::kFloat32 : type);
    Value* y = normalize != nullptr ? expand_normalize(builder, *normalize, x)
                                    : expand_softmax(builder, *softmax, x);
    graph.replace_uses(node->result(), builder.cast(y, type));
  }
  graph.tidy();
  return graph;
}

}  // namespace fuseline::cuda
