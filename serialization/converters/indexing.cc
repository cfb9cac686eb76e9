// The Gather and Scatter ops, which all become the IR's two.
#include "ops/indexing.h"

#include <algorithm>

#include "graph/host_tensor.h"
#include "ops/source.h"
#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"

namespace fuseline {
namespace {

// A device cannot report a bad index, so constant ones are checked here.
void check_constant_indices(Conversion& node, const Value* indices, const Dim& extent) {
  if (!is_signed_integer(indices->element())) {
    invalid("expected int32 or int64 indices, got ", indices->type().to_string());
  }
  const Tensor* tensor = constant_of(indices);
  if (tensor == nullptr || tensor->size() == 0) return;
  const auto [lowest, highest] = std::ranges::minmax(integers_of(*tensor));
  for (const std::int64_t index : {lowest, highest}) {
    const Dim room = index < 0 ? extent + index : extent - index - 1;
    if (room.is_constant() && !room.is_nonnegative()) {
      invalid("index ", index, " is out of range for an axis of size ", extent.to_string());
    }
    node.graph().assume_nonnegative(room);
  }
}

// The first of constant indices, if they count up by one from there without changing sign.
std::optional<std::int64_t> start_of_run(const Value* indices) {
  const Tensor* tensor = constant_of(indices);
  if (tensor == nullptr || tensor->size() == 0) return std::nullopt;
  const Extents values = integers_of(*tensor);
  const auto breaks = [](std::int64_t a, std::int64_t b) { return b == 0 || a >= b || a + 1 != b; };
  if (std::ranges::adjacent_find(values, breaks) != values.end()) return std::nullopt;
  return values[0];
}

Values convert_gather(Conversion& node) {
  const int axis = resolve_axis(node.integer("axis", 0), node.input(0)->rank());
  return {lower_take(node, node.input(0), node.input(1), axis)};
}

// The part of the data that the indices of GatherElements reach: beside `axis`, they may be
// smaller.
Value* indexed_part(Conversion& node, Value* data, const Value* indices, int axis) {
  require_equal(data->rank(), indices->rank(), "the ranks of the data and the indices");
  check_constant_indices(node, indices, data->shape()[axis]);
  for (int other = 0; other < data->rank(); ++other) {
    if (other != axis) data = node.slice(data, other, 0, indices->shape()[other]);
  }
  return data;
}

Values convert_gather_elements(Conversion& node) {
  const int axis = resolve_axis(node.integer("axis", 0), node.input(0)->rank());
  Value* indices = node.input(1);
  return {node.emit(Gather{axis}, {indexed_part(node, node.input(0), indices, axis), indices})};
}

ScatterKind scatter_kind_of(const Conversion& node) {
  const std::string reduction = node.text("reduction", "none");
  if (reduction == "none") return ScatterKind::kReplace;
  if (reduction == "add") return ScatterKind::kAdd;
  if (reduction == "mul") return ScatterKind::kMul;
  if (reduction == "min") return ScatterKind::kMin;
  if (reduction == "max") return ScatterKind::kMax;
  unsupported("unsupported reduction '", reduction, "'");
}

// Scatters into the part that the indices reach, then joins the rest of the data on again.
Values convert_scatter_elements(Conversion& node) {
  Value* data = node.input(0);
  Value* indices = node.input(1);
  const int axis = resolve_axis(node.integer("axis", 0), data->rank());
  Value* result = node.emit(Scatter{axis, scatter_kind_of(node)},
                            {indexed_part(node, data, indices, axis), indices, node.input(2)});
  for (int grown = 0; grown < data->rank(); ++grown) {
    const Dim covered = result->shape()[grown];
    if (covered == data->shape()[grown]) continue;
    Value* rest = node.slice(data, grown, covered, data->shape()[grown] - covered);
    for (int later = grown + 1; later < data->rank(); ++later) {
      rest = node.slice(rest, later, 0, result->shape()[later]);
    }
    result = node.concat({result, rest}, grown);
  }
  return {result};
}

// The operands of GatherND or ScatterND as [batch, places, inner] data and [batch, count, 1]
// indices.
struct FlatIndexing {
  Value* data;
  Value* indices;
  Shape selected;  // The shape of what the indices select, in ONNX's terms.
};

// An index tuple becomes one offset. If any of its members is out of range, so is the offset.
Value* offsets_of_tuples(Conversion& node, Value* tuples, std::span<const Dim> extents) {
  Value* zero = node.size(0);
  Value* offset = nullptr;
  Value* is_inside = nullptr;
  for (int k = 0; k < std::ssize(extents); ++k) {
    Value* index = node.slice(tuples, 2, k, 1);
    check_constant_indices(node, index, extents[k]);
    if (extents.size() == 1) return index;
    Value* extent = node.size(extents[k]);
    index = node.select(node.less(index, zero), node.add(index, extent), index);
    Value* fits = node.pointwise(
        PointwiseKind::kAnd,
        {node.pointwise(PointwiseKind::kLessOrEqual, {zero, index}), node.less(index, extent)});
    is_inside = k == 0 ? fits : node.pointwise(PointwiseKind::kAnd, {is_inside, fits});
    offset = k == 0 ? index : node.add(node.mul(offset, extent), index);
  }
  return node.select(is_inside, offset, node.size(element_count(extents)));
}

FlatIndexing flatten_indexing(Conversion& node, std::int64_t batch_axes) {
  Value* data = node.input(0);
  Value* indices = node.cast(node.input(1), ElementType::kInt64);
  require_rank(indices, 1);
  const int last = indices->rank() - 1;
  const std::int64_t depth = indices->shape().back().constant();
  if (batch_axes < 0 || batch_axes > last || depth < 1 || depth > data->rank() - batch_axes) {
    invalid(indices->type().to_string(), " cannot index ", data->type().to_string());
  }
  const int first = static_cast<int>(batch_axes);
  const int end = first + static_cast<int>(depth);
  for (int axis = 0; axis < first; ++axis) {
    require_equal(data->shape()[axis], indices->shape()[axis], "batch sizes");
  }
  Shape selected(indices->shape().begin(), indices->shape().end() - 1);
  selected.insert(selected.end(), data->shape().begin() + end, data->shape().end());
  const Dim batch = size_between(data, 0, first);
  Value* tuples = node.reshape(indices, {batch, size_between(indices, first, last), depth});
  return {node.reshape(
              data, {batch, size_between(data, first, end), size_between(data, end, data->rank())}),
          offsets_of_tuples(node, tuples, std::span(data->shape()).subspan(first, depth)),
          selected};
}

Values convert_gather_nd(Conversion& node) {
  const auto [data, indices, selected] = flatten_indexing(node, node.integer("batch_dims", 0));
  return {node.reshape(node.emit(Gather{1}, {data, indices}), selected)};
}

// Exporters write `x[a:b] = y` this way; a run of places is a Concat, which fuses.
Values convert_scatter_nd(Conversion& node) {
  const auto [data, indices, selected] = flatten_indexing(node, 0);
  require_equal(node.input(2)->rank(), std::ssize(selected),
                "the rank of the updates and of their places");
  const Dim count = indices->shape()[1];
  Value* updates = node.reshape(node.input(2), {1, count, data->shape()[2]});
  const ScatterKind kind = scatter_kind_of(node);
  const std::int64_t start = start_of_run(indices).value_or(-1);
  if (kind != ScatterKind::kReplace || start < 0) {
    return {node.reshape(node.emit(Scatter{1, kind}, {data, indices, updates}),
                         node.input(0)->shape())};
  }
  Values parts = {node.slice(data, 1, 0, start), updates,
                  node.slice(data, 1, start + count, data->shape()[1] - start - count)};
  if (parts.back()->shape()[1] == 0) parts.pop_back();
  if (start == 0) parts.erase(parts.begin());
  return {node.reshape(node.concat(parts, 1), node.input(0)->shape())};
}

Values convert_one_hot(Conversion& node) {
  Value* indices = node.cast(node.input(0), ElementType::kInt64);
  const int axis = resolve_axis(node.integer("axis", -1), indices->rank() + 1);
  const Dim depth = node.known_size(node.cast(node.input(1), ElementType::kInt64));
  node.graph().assume_nonnegative(depth);
  indices = node.insert_axis(indices, axis);
  if (node.opset() >= 11) {
    indices =
        node.select(node.less(indices, node.size(0)), node.add(indices, node.size(depth)), indices);
  }
  Value* values = node.reshape(node.input(2), {2});
  return {node.select(node.equal(indices, node.iota(depth, axis, indices->rank())),
                      node.slice(values, 0, 1, 1), node.slice(values, 0, 0, 1))};
}

Values convert_reverse_sequence(Conversion& node) {
  Value* x = node.input(0);
  const int time = resolve_axis(node.integer("time_axis", 0), x->rank());
  const int batch = resolve_axis(node.integer("batch_axis", 1), x->rank());
  Value* step = node.iota(x->shape()[time], time, x->rank());
  Value* length = node.along(node.input(1), batch, x->rank());
  Value* mirrored = node.sub(node.sub(length, node.size(1)), step);
  return {node.emit(Gather{time}, {x, node.select(node.less(step, length), mirrored, step)})};
}

Value* take_by(Conversion& node, const Gather& gather, Value* x, Value* indices) {
  const int axis = gather.axis;
  const Dim extent = x->shape()[resolve_axis(axis, x->rank())];
  check_constant_indices(node, indices, extent);
  Shape shape = x->shape();
  shape.insert(shape.erase(shape.begin() + axis), indices->shape().begin(), indices->shape().end());
  if (const std::optional<std::int64_t> start = start_of_run(indices)) {
    const Dim first = *start < 0 ? extent + *start : *start;
    return node.reshape(node.slice(x, axis, first, element_count(indices->shape())), shape);
  }
  return node.reshape(node.emit(gather, {x, node.along(indices, axis, x->rank())}), shape);
}

}  // namespace

Value* lower_take(Conversion& node, Value* x, Value* indices, int axis) {
  return take_by(node, {axis}, x, indices);
}

Value* lower_take_in_range(Conversion& node, Value* x, Value* indices, int axis) {
  return take_by(node, {axis, /*is_in_range=*/true}, x, indices);
}

OpFamily indexing_ops() {
  return {
      {"Gather", convert_gather, 2, "axis"},
      {"GatherElements", convert_gather_elements, 2, "axis"},
      {"GatherND", convert_gather_nd, 2, "batch_dims"},
      {"OneHot", convert_one_hot, 3, "axis"},
      {"ReverseSequence", convert_reverse_sequence, 2, "batch_axis time_axis"},
      {"Scatter", convert_scatter_elements, 3, "axis"},
      {"ScatterElements", convert_scatter_elements, 3, "axis reduction", "no reduction mean"},
      {"ScatterND", convert_scatter_nd, 3, "reduction", "no reduction mean"},
  };
}

}  // namespace fuseline
