// Ops whose results have a size that only the data can tell.
#include "ops/selection.h"

#include <limits>

#include "ops/indexing.h"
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

// Unique's results for a vector. It is sorted, so equal elements form runs, the earliest first.
Values unique_elements(Conversion& node, Value* x) {
  using enum PointwiseKind;
  const Dim length = x->shape()[0];
  const Values ranked = node.emit_all(TopK{length, /*largest=*/false}, {x});
  Value* sorted = ranked[0];
  Value* places = node.iota(length);
  Value* before = lower_take(node, sorted, node.unary(kRelu, node.sub(places, node.size(1))), 0);
  // NaN comes last, and equals itself here.
  Value* differs = node.pointwise(
      kAnd, {node.unary(kNot, node.equal(sorted, before)), node.equal(before, before)});
  Value* opens = node.pointwise(kOr, {differs, node.equal(places, node.size(0))});
  Value* starts = nonzero_offsets(node, opens);
  const Dim count = starts->shape()[0];
  Value* bounds = node.concat({starts, node.reshape(node.size(length), {1})}, 0);
  Value* counts = node.sub(node.slice(bounds, 0, 1, count), starts);
  Value* firsts = lower_take(node, ranked[1], starts, 0);
  Value* runs = node.emit(CumSum(), {node.cast(opens, ElementType::kInt64)});
  runs = node.sub(runs, node.size(1));
  if (!node.flag("sorted", true)) {
    const Values by_first = node.emit_all(TopK{count, /*largest=*/false}, {firsts});
    firsts = by_first[0];
    counts = lower_take(node, counts, by_first[1], 0);
    runs =
        lower_take(node, node.emit(Scatter{0}, {firsts, by_first[1], node.iota(count)}), runs, 0);
  }
  return {lower_take(node, x, firsts, 0), firsts, node.emit(Scatter{0}, {runs, ranked[1], runs}),
          counts};
}

Values convert_unique(Conversion& node) {
  const auto [x, axis] = input_and_axis(node);
  if (x->rank() == 1) return unique_elements(node, x);
  Value* rows = node.move_axis(x, axis, 0);
  rows = node.reshape(rows, {rows->shape()[0], size_between(rows, 1, rows->rank())});
  const Values found = node.emit_all(DistinctRows{node.flag("sorted", true)}, {rows});
  const Dim count = node.known_size(found[3]);
  Value* firsts = node.slice(found[0], 0, 0, count);
  return {lower_take(node, x, firsts, axis), firsts, found[1], node.slice(found[2], 0, 0, count)};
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
