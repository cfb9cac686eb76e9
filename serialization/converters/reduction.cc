// Reductions, running sums and sorting.
#include <algorithm>
#include <limits>

#include "ops/indexing.h"
#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"

namespace fuseline {
namespace {

using ReducedAxes = std::vector<int>;

template <ReduceKind kKind>
Value* plain_reduction(Conversion& node, Value* x, const ReducedAxes& axes) {
  return axes.empty() ? x : node.reduce(kKind, x, axes);
}

constexpr auto kSumOver = plain_reduction<ReduceKind::kSum>;

// Roots and logarithms of integers are taken in float64.
Value* as_wide_real(Conversion& node, Value* x) {
  return is_real(x->element()) ? node.widened(x) : node.cast(x, ElementType::kFloat64);
}

Value* l1_reduction(Conversion& node, Value* x, const ReducedAxes& axes) {
  return kSumOver(node, node.unary(PointwiseKind::kAbs, x), axes);
}

Value* sum_square_reduction(Conversion& node, Value* x, const ReducedAxes& axes) {
  x = node.widened(x);
  return kSumOver(node, node.mul(x, x), axes);
}

Value* l2_reduction(Conversion& node, Value* x, const ReducedAxes& axes) {
  return node.unary(PointwiseKind::kSqrt, sum_square_reduction(node, as_wide_real(node, x), axes));
}

Value* log_sum_reduction(Conversion& node, Value* x, const ReducedAxes& axes) {
  return node.unary(PointwiseKind::kLog, kSumOver(node, as_wide_real(node, x), axes));
}

// The largest element is taken out first, unless it is infinite, so that nothing overflows.
Value* log_sum_exp_reduction(Conversion& node, Value* x, const ReducedAxes& axes) {
  x = as_wide_real(node, x);
  Value* largest = plain_reduction<ReduceKind::kMax>(node, x, axes);
  Value* is_finite = node.less(node.unary(PointwiseKind::kAbs, largest),
                               node.number(x, std::numeric_limits<double>::infinity()));
  Value* shift = node.select(is_finite, largest, node.number(x, 0));
  Value* terms = node.unary(PointwiseKind::kExp, node.sub(x, shift));
  return node.add(log_sum_reduction(node, terms, axes), shift);
}

Value* apply_keepdims(Conversion& node, Value* x, const ReducedAxes& axes) {
  if (node.flag("keepdims", true)) return x;
  Shape shape;
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (std::ranges::count(axes, axis) == 0) shape.push_back(x->shape()[axis]);
  }
  return node.reshape(x, std::move(shape));
}

template <Value* (*kReduction)(Conversion&, Value*, const ReducedAxes&)>
Values convert_reduce(Conversion& node) {
  Value* x = node.input(0);
  ReducedAxes axes = node.axes(1, x->rank()).value_or(ReducedAxes());
  if (axes.empty() && !node.flag("noop_with_empty_axes")) axes = axes_between(0, x->rank());
  return {apply_keepdims(node, node.cast(kReduction(node, x, axes), x->element()), axes)};
}

Values convert_arg_extreme(Conversion& node) {
  Value* x = node.input(0);
  const int axis = resolve_axis(node.integer("axis", 0), x->rank());
  const bool wants_last = node.flag("select_last_index");
  Value* index =
      lower_arg_extreme(node, wants_last ? node.reverse(x, axis) : x, axis, node.op() == "ArgMax");
  if (wants_last) index = node.sub(node.size(x->shape()[axis] - 1), index);
  return {apply_keepdims(node, index, {axis})};
}

Values top_along(Conversion& node, Value* x, int axis, const TopK& op) {
  const int last = x->rank() - 1;
  Values results = node.emit_all(op, {node.move_axis(x, axis, last)});
  node.graph().assume_nonnegative(op.count);
  node.graph().assume_nonnegative(x->shape()[axis] - op.count);
  for (Value*& result : results) result = node.move_axis(result, last, axis);
  return results;
}

Values convert_top_k(Conversion& node) {
  Value* x = node.input(0);
  const Dim count =
      node.opset() < 10 ? node.required<std::int64_t>("k") : node.known_size(node.input(1));
  return top_along(node, x, resolve_axis(node.integer("axis", -1), x->rank()),
                   {count, node.flag("largest", true)});
}

Values convert_cum_sum(Conversion& node) {
  Value* x = node.input(0);
  const int axis = resolve_axis(node.known_size(node.input(1)).constant(), x->rank());
  const int last = x->rank() - 1;
  const auto oriented = [&](Value* y) { return node.flag("reverse") ? node.reverse(y, last) : y; };
  Value* rows = oriented(node.move_axis(x, axis, last));
  if (node.flag("exclusive")) {
    Value* shifted = lower_constant_pad(node, rows, last, 1, 0, node.number(x, 0));
    rows = node.slice(shifted, last, 0, x->shape()[axis]);
  }
  return {node.move_axis(oriented(node.emit(CumSum(), {rows})), last, axis)};
}

}  // namespace

Value* lower_arg_extreme(Conversion& node, Value* x, int axis, bool largest) {
  // TopK sorts NaN above every number, so among the smallest it would pass over one.
  if (!largest && is_real(x->element())) {
    return top_along(node, node.unary(PointwiseKind::kNeg, x), axis, {1})[1];
  }
  return top_along(node, x, axis, {1, largest})[1];
}

OpFamily reduction_ops() {
  constexpr const char* kAttributes = "axes keepdims noop_with_empty_axes";
  return {
      {"ArgMax", convert_arg_extreme, 1, "axis keepdims select_last_index"},
      {"ArgMin", convert_arg_extreme, 1, "axis keepdims select_last_index"},
      {"CumSum", convert_cum_sum, 2, "exclusive reverse"},
      {"ReduceL1", convert_reduce<l1_reduction>, 2, kAttributes},
      {"ReduceL2", convert_reduce<l2_reduction>, 2, kAttributes},
      {"ReduceLogSum", convert_reduce<log_sum_reduction>, 2, kAttributes},
      {"ReduceLogSumExp", convert_reduce<log_sum_exp_reduction>, 2, kAttributes},
      {"ReduceMax", convert_reduce<plain_reduction<ReduceKind::kMax>>, 2, kAttributes},
      {"ReduceMean", convert_reduce<plain_reduction<ReduceKind::kMean>>, 2, kAttributes},
      {"ReduceMin", convert_reduce<plain_reduction<ReduceKind::kMin>>, 2, kAttributes},
      {"ReduceProd", convert_reduce<plain_reduction<ReduceKind::kProduct>>, 2, kAttributes},
      {"ReduceSum", convert_reduce<kSumOver>, 2, kAttributes},
      {"ReduceSumSquare", convert_reduce<sum_square_reduction>, 2, kAttributes},
      {"TopK", convert_top_k, 2, "axis k largest sorted"},
  };
}

}  // namespace fuseline
