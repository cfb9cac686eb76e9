#pragma once

#include <functional>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "ops/pointwise.h"
#include "ops/reduction.h"

namespace fuseline {

// Adds nodes to a graph, for the importer and for rewrites. It leaves out ops that would change
// nothing, and evaluates those whose operands are all constant, so arithmetic on weights is written
// like any other.
class Builder {
 public:
  // New nodes are called `name`.
  explicit Builder(Graph& graph, std::string name = {}) : graph_(graph), name_(std::move(name)) {}

  [[nodiscard]] Graph& graph() const { return graph_; }
  [[nodiscard]] const std::string& name() const { return name_; }

  Values emit_all(const Op& op, Values operands);
  Value* emit(const Op& op, Values operands) { return emit_all(op, std::move(operands)).at(0); }

  Value* constant(Tensor value);
  Value* scalar(ElementType type, double value);
  // An int64 scalar.
  Value* size(const Dim& size);

  // Broadcasts as NumPy does: operands of lower rank gain leading axes.
  Value* pointwise(PointwiseKind kind, Values operands);
  Value* add(Value* a, Value* b) { return pointwise(PointwiseKind::kAdd, {a, b}); }
  Value* sub(Value* a, Value* b) { return pointwise(PointwiseKind::kSub, {a, b}); }
  Value* mul(Value* a, Value* b) { return pointwise(PointwiseKind::kMul, {a, b}); }
  Value* div(Value* a, Value* b) { return pointwise(PointwiseKind::kDiv, {a, b}); }
  Value* cast(Value* x, ElementType to);

  // These two record what they cannot prove about sizes as assumptions of the graph.
  Value* reshape(Value* x, Shape shape);
  Value* slice(Value* x, int axis, const Dim& start, const Dim& size, std::int64_t step = 1);
  // Adds leading axes of size 1 up to `rank`.
  Value* with_rank(Value* x, int rank);
  Value* broadcast(Value* x, Shape shape);
  Value* transpose(Value* x, std::vector<int> permutation);
  Value* concat(Values parts, int axis);

  Value* reduce(ReduceKind kind, Value* x, std::vector<int> axes);
  // [..., K] x [K, M] -> [..., M]
  Value* project(Value* x, Value* weight);

 private:
  Graph& graph_;
  std::string name_;
};

// Whether `op` on `operands` should be evaluated now: they are constant, no size is symbolic, and
// the results would not be much larger than they are.
bool is_foldable(const Op& op, const Values& operands);

// Given a node's operands, builds its results.
using Expansion = std::function<Values(Builder& builder, Values operands)>;

// A graph with an input for each operand of `node`. A constant operand's input is unused: `expand`
// receives the constant itself.
Graph graph_of(const Node& node, const Expansion& expand);
// The same, by the op's own `expand`.
Graph expansion_of(const Node& node);

}  // namespace fuseline
