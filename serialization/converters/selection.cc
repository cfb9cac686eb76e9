// Ops whose results have a size that only the data can tell.
#include <limits>

#include "ops/indexing.h"
#include "ops/suppression.h"
#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"
#include "serialization/import/scope.h"

namespace fuseline {
namespace {

Value* as_vector(Conversion& node, Value* x) {
  return node.reshape(x, {element_count(x->shape())});
}

// The offsets of the non-zero elements of `x`.
Value* nonzero_offsets(Conversion& node, Value* x) {
  Value*& offsets = node.scope().region().places_in(x);
  if (offsets != nullptr) return offsets;
  Value* truths = node.cast(as_vector(node, x), ElementType::kBool);
  const Dim count =
      node.known_size(node.reduce(ReduceKind::kSum, node.cast(truths, ElementType::kInt64), {0}));
  return offsets = node.emit(TruePlaces{count}, {truths});
}

// For each axis of `shape`, where these offsets lie along it.
Values coordinates_of(Conversion& node, Value* offsets, const Shape& shape) {
  Values coordinates(shape.size(), offsets);
  for (std::size_t axis = shape.size(); axis-- > 1;) {
    Value* extent = node.size(max(shape[axis], 1));
    coordinates[axis - 1] = node.div(coordinates[axis], extent);
    coordinates[axis] = node.sub(coordinates[axis], node.mul(coordinates[axis - 1], extent));
  }
  return coordinates;
}

Value* stacked_along(Conversion& node, Values vectors, int axis) {
  for (Value*& vector : vectors) vector = node.insert_axis(vector, axis);
  return node.concat(std::move(vectors), axis);
}

Values convert_non_zero(Conversion& node) {
  Value* x = node.input(0);
  Value* offsets = nonzero_offsets(node, x);
  if (x->rank() == 0) return {node.filled(ElementType::kInt64, {0, offsets->shape()[0]}, 0)};
  return {stacked_along(node, coordinates_of(node, offsets, x->shape()), 0)};
}

// The input and its axis. Without one, the input is flattened.
std::pair<Value*, int> input_and_axis(Conversion& node) {
  Value* x = node.input(0);
  const std::optional<std::int64_t> axis = node.find<std::int64_t>("axis");
  return axis ? std::pair(x, resolve_axis(*axis, x->rank())) : std::pair(as_vector(node, x), 0);
}

// The condition may be shorter than the axis, and what it has beyond the axis is ignored.
Values convert_compress(Conversion& node) {
  const auto [x, axis] = input_and_axis(node);
  Value* condition = node.input(1);
  require_rank(condition, 1, 1);
  condition = node.slice(condition, 0, 0, min(condition->shape()[0], x->shape()[axis]));
  return {lower_take(node, x, nonzero_offsets(node, condition), axis)};
}

// The rows of a matrix in rising order, and where each came from.
std::pair<Value*, Value*> sorted_rows(Conversion& node, Value* rows) {
  if (rows->shape()[1] == 1) {
    const Values ranked =
        node.emit_all(TopK{rows->shape()[0], /*largest=*/false}, {as_vector(node, rows)});
    return {node.reshape(ranked[0], rows->shape()), ranked[1]};
  }
  Value* order = node.emit(RowOrder(), {rows});
  return {lower_take_in_range(node, rows, order, 0), order};
}

// Whether each row is the first, or differs from the one before it. NaN equals itself here.
Value* opens_run(Conversion& node, Value* rows) {
  using enum PointwiseKind;
  const Dim firsts = min(rows->shape()[0], 1);
  const Dim pairs = rows->shape()[0] - firsts;
  Value* before = node.slice(rows, 0, 0, pairs);
  Value* after = node.slice(rows, 0, firsts, pairs);
  Value* differs = node.unary(kNot, node.equal(before, after));
  if (is_real(rows->element())) {
    Value* has_number = node.pointwise(kOr, {node.equal(before, before), node.equal(after, after)});
    differs = node.pointwise(kAnd, {differs, has_number});
  }
  if (rows->shape()[1] != 1) differs = node.reduce(ReduceKind::kMax, differs, {1});
  return node.concat({node.filled(ElementType::kBool, {firsts}, 1), as_vector(node, differs)}, 0);
}

// Each slice along the axis is a row. Once they are sorted, equal ones form runs, the earliest
// first. The values alone do not need to know where a row came from.
Values convert_unique(Conversion& node) {
  const auto [x, axis] = input_and_axis(node);
  Value* slices = node.move_axis(x, axis, 0);
  Shape shape = slices->shape();
  const Dim length = shape[0];
  const auto [sorted, order] =
      sorted_rows(node, node.reshape(slices, {length, size_between(slices, 1, slices->rank())}));
  Value* opens = opens_run(node, sorted);
  Value* starts = nonzero_offsets(node, opens);
  const Dim count = shape[0] = starts->shape()[0];
  Value* bounds = node.concat({starts, node.reshape(node.size(length), {1})}, 0);
  Value* counts = node.sub(node.slice(bounds, 0, 1, count), starts);
  Value* runs = node.emit(CumSum(), {node.cast(opens, ElementType::kInt64)});
  runs = node.sub(runs, node.size(1));
  const auto take = [&](Value* from, Value* at) { return lower_take_in_range(node, from, at, 0); };
  if (!node.flag("sorted", true)) {
    Value* by_first = node.emit_all(TopK{count, /*largest=*/false}, {take(order, starts)})[1];
    starts = take(starts, by_first);
    counts = take(counts, by_first);
    runs = take(node.emit(Scatter{0}, {by_first, by_first, node.iota(count)}), runs);
  }
  return {node.move_axis(node.reshape(take(sorted, starts), shape), 0, axis), take(order, starts),
          node.emit(Scatter{0}, {runs, order, runs}), counts};
}

Values convert_non_max_suppression(Conversion& node) {
  const auto threshold = [&](int input, double fallback) {
    Value* given = node.optional_input(input);
    return given != nullptr ? node.reshape(given, {})
                            : node.scalar(ElementType::kFloat32, fallback);
  };
  Value* scores = node.input(1);
  require_rank(scores, 3, 3);
  Value* limit = node.optional_input(2);
  const Dim most = limit != nullptr ? max(node.known_size(limit), 0) : 0;
  const Values found =
      node.emit_all(SuppressOverlaps{min(most, scores->shape()[2]), node.flag("center_point_box")},
                    {node.input(0), scores, threshold(3, 0),
                     threshold(4, -std::numeric_limits<double>::infinity())});
  Value* offsets = node.slice(found[0], 0, 0, node.known_size(found[1]));
  return {stacked_along(node, coordinates_of(node, offsets, scores->shape()), 1)};
}

}  // namespace

OpFamily selection_ops() {
  return {
      {"Compress", convert_compress, 2, "axis"},
      {"NonMaxSuppression", convert_non_max_suppression, 5, "center_point_box"},
      {"NonZero", convert_non_zero},
      {"Unique", convert_unique, 1, "axis sorted"},
  };
}

}  // namespace fuseline
