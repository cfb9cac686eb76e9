// Ops that read shapes, change them, or make a tensor from one.
#include <algorithm>
#include <cmath>

#include "graph/host_tensor.h"
#include "ops/movement.h"
#include "ops/source.h"
#include "serialization/converters/converters.h"
#include "serialization/import/scope.h"
#include "serialization/import/size_tracker.h"

namespace fuseline {
namespace {

Values convert_constant(Conversion& node) {
  if (const auto tensor = node.find<Tensor>("value")) return {node.constant(*tensor)};
  if (const auto value = node.find<std::int64_t>("value_int")) return {node.size(*value)};
  if (const auto value = node.find<float>("value_float")) {
    return {node.scalar(ElementType::kFloat32, *value)};
  }
  if (const auto values = node.find<Extents>("value_ints")) {
    return {node.constant(tensor_of_integers(ElementType::kInt64, {std::ssize(*values)}, *values))};
  }
  const auto values = node.find<std::vector<float>>("value_floats");
  if (!values) invalid("it has no value");
  return {node.constant(tensor_of_reals(ElementType::kFloat32, {std::ssize(*values)},
                                        std::vector<double>(values->begin(), values->end())))};
}

// A shape given as an input.
Shape requested_shape(Conversion& node, int input) {
  Shape shape = node.known_sizes(node.input(input));
  for (const Dim& size : shape) {
    if (size.is_constant() && size.constant() < 0) {
      invalid("a size in ", to_string(shape), " is negative");
    }
    node.graph().assume_nonnegative(size);
  }
  return shape;
}

Values convert_constant_of_shape(Conversion& node) {
  const std::optional<Tensor> value = node.find<Tensor>("value");
  Value* fill = value ? node.constant(reshaped(*value, {})) : node.scalar(ElementType::kFloat32, 0);
  return {node.broadcast(fill, requested_shape(node, 0))};
}

Values convert_shape(Conversion& node) {
  const Shape& shape = node.input(0)->shape();
  const std::int64_t rank = std::ssize(shape);
  const auto bound = [&](const char* attribute, std::int64_t fallback) {
    const std::int64_t axis = node.integer(attribute, fallback);
    return std::clamp<std::int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const std::int64_t start = bound("start", 0);
  const Shape sizes(shape.begin() + start, shape.begin() + std::max(start, bound("end", rank)));
  return {materialize_sizes(node.graph(), sizes, {ElementType::kInt64, {std::ssize(sizes)}})};
}

Values convert_size(Conversion& node) { return {node.size(element_count(node.input(0)->shape()))}; }

// A real that is a whole constant or a cast size, as that size.
std::optional<Dim> whole_number_in(Conversion& node, const Value* x) {
  constexpr double kExactInFloat32 = 1 << 24;
  if (const std::optional<double> number = scalar_of(x)) {
    if (*number != std::floor(*number) || std::fabs(*number) > kExactInFloat32) return std::nullopt;
    return static_cast<std::int64_t>(*number);
  }
  if (x->defined_by<Cast>() == nullptr || is_half(x->element())) return std::nullopt;
  const std::optional<Shape> sizes = node.scope().region().find_sizes(x->source());
  if (!sizes) return std::nullopt;
  node.graph().assume_nonnegative(static_cast<std::int64_t>(kExactInFloat32) - sizes->front());
  return sizes->front();
}

// How many steps there are, in whole numbers. Unset unless the step is a constant one.
std::optional<Dim> whole_steps_of_range(Conversion& node) {
  const auto number = [&](int input) -> std::optional<Dim> {
    Value* x = node.input(input);
    return is_real(x->element()) ? whole_number_in(node, x) : node.known_size(x);
  };
  if (!scalar_of(node.input(2))) return std::nullopt;
  const std::optional<Dim> start = number(0);
  const std::optional<Dim> end = number(1);
  const std::optional<Dim> step = number(2);
  if (!start || !end || !step) return std::nullopt;
  return 0 - floor_div(*start - *end, *step);
}

Dim length_of_range(Conversion& node) {
  if (scalar_of(node.input(2)) == 0) invalid("the step is zero");
  if (const std::optional<Dim> steps = whole_steps_of_range(node)) {
    if (steps->is_constant() || node.scope().region().computed_sizes().clamps(*steps)) {
      return max(*steps, 0);
    }
    node.graph().assume_nonnegative(*steps);
    return *steps;
  }
  const auto wide = [&](int input) { return node.cast(node.input(input), ElementType::kFloat64); };
  Value* steps = node.unary(PointwiseKind::kCeil, node.div(node.sub(wide(1), wide(0)), wide(2)));
  if (!(std::fabs(scalar_of(steps).value_or(0)) < 0x1p62)) invalid("the range has no end");
  return node.known_size(node.cast(node.unary(PointwiseKind::kRelu, steps), ElementType::kInt64));
}

Values convert_range(Conversion& node) {
  Value* start = node.reshape(node.input(0), {});
  Value* step = node.reshape(node.input(2), {});
  if (element_count(node.input(1)->shape()) != 1) invalid("the limit is not one number");
  const Dim count = length_of_range(node);
  const ElementType type = start->element();
  start = node.widened(start);
  Value* result = node.cast(node.iota(count), start->element());
  if (scalar_of(step) != 1) result = node.mul(result, node.widened(step));
  if (scalar_of(start) != 0) result = node.add(result, start);
  return {node.cast(result, type)};
}

Values convert_eye_like(Conversion& node) {
  Value* x = node.input(0);
  require_rank(x, 2, 2);
  const std::optional<std::int64_t> code = node.find<std::int64_t>("dtype");
  Value* offset = node.sub(node.iota(x->shape()[1], 1, 2), node.iota(x->shape()[0], 0, 2));
  return {node.cast(node.equal(offset, node.size(node.integer("k", 0))),
                    code ? element_type_from_onnx(*code) : x->element())};
}

// A 0 copies the input's size, and a -1 takes what is left.
Values convert_reshape(Conversion& node) {
  Value* x = node.input(0);
  Shape shape = node.known_sizes(node.input(1));
  const bool zero_copies = !node.flag("allowzero");
  std::optional<int> open_axis;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    Dim& size = shape[axis];
    if (!size.is_constant()) {
      const bool is_copy = axis < x->rank() && size == x->shape()[axis];
      node.graph().assume_nonnegative(zero_copies && !is_copy ? size - 1 : size);
    } else if (size == 0 && zero_copies) {
      require_axis(axis, x->rank());
      size = x->shape()[axis];
    } else if (size == -1 && !open_axis) {
      open_axis = axis;
    } else if (size.constant() < 0) {
      invalid("cannot reshape ", to_string(x->shape()), " to ", to_string(shape));
    }
  }
  if (open_axis) {
    const Dim others = 0 - element_count(shape);
    if (others == 0) invalid("the -1 in ", to_string(shape), " could be any size");
    node.graph().assume_nonnegative(others - 1);
    shape[*open_axis] = floor_div(element_count(x->shape()), others);
  }
  return {node.reshape(x, std::move(shape))};
}

Values convert_flatten(Conversion& node) {
  Value* x = node.input(0);
  const std::int64_t given = node.integer("axis", 1);
  const int axis = given == x->rank() ? x->rank() : resolve_axis(given, x->rank());
  return {node.reshape(x, {size_between(x, 0, axis), size_between(x, axis, x->rank())})};
}

// A computed size has too many values to get a graph for each, so it is assumed to be larger.
bool is_one(Conversion& node, const Dim& size) {
  if (!node.scope().region().computed_sizes().is_computed(size)) return size.constant() == 1;
  node.graph().assume_nonnegative(size - 2);
  return false;
}

Values convert_squeeze(Conversion& node) {
  Value* x = node.input(0);
  const std::optional<std::vector<int>> axes = node.axes(1, x->rank());
  Shape shape;
  for (int axis = 0; axis < x->rank(); ++axis) {
    const Dim& size = x->shape()[axis];
    const bool has_axes = axes && !axes->empty();
    if (has_axes ? std::ranges::count(*axes, axis) > 0 : is_one(node, size)) {
      require_equal(size, 1, "the size of an axis to remove and the size it must have");
    } else {
      shape.push_back(size);
    }
  }
  return {node.reshape(x, std::move(shape))};
}

Values convert_unsqueeze(Conversion& node) {
  Shape shape = node.input(0)->shape();
  const std::size_t added = node.list("axes", 1).value_or(Shape()).size();
  std::optional<std::vector<int>> axes = node.axes(1, static_cast<int>(shape.size() + added));
  if (!axes) invalid("it has no axes");
  std::ranges::sort(*axes);
  for (const int axis : *axes) shape.insert(shape.begin() + axis, 1);
  return {node.reshape(node.input(0), std::move(shape))};
}

// The standard forbids negative axes here, but PyTorch's exporter writes them.
Values convert_transpose(Conversion& node) {
  Value* x = node.input(0);
  std::vector<int> permutation = identity_permutation(x->rank());
  std::ranges::reverse(permutation);
  if (const std::optional<Extents> given = node.find<Extents>("perm")) {
    permutation.clear();
    for (const std::int64_t axis : *given) permutation.push_back(resolve_axis(axis, x->rank()));
  }
  return {node.reorder_axes(x, std::move(permutation))};
}

Values convert_expand(Conversion& node) {
  Shape shape = requested_shape(node, 1);
  Value* x = node.input(0);
  x = node.with_rank(x, std::max(x->rank(), static_cast<int>(shape.size())));
  shape.insert(shape.begin(), x->rank() - shape.size(), 1);
  return {node.broadcast(x, broadcast_shape({x->type(), {x->element(), shape}}))};
}

// Each repeated axis gets one before it to broadcast along.
Values convert_tile(Conversion& node) {
  Value* x = node.input(0);
  const Shape repeats = requested_shape(node, 1);
  require_equal(x->rank(), std::ssize(repeats), "the counts of axes and of repeats");
  Shape narrow;
  Shape wide;
  Shape tiled;
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (repeats[axis] != 1) {
      narrow.emplace_back(1);
      wide.push_back(repeats[axis]);
    }
    narrow.push_back(x->shape()[axis]);
    wide.push_back(x->shape()[axis]);
    tiled.push_back(x->shape()[axis] * repeats[axis]);
  }
  return {node.reshape(node.broadcast(node.reshape(x, narrow), wide), tiled)};
}

// Whether the blocks' own two axes come before the channels (DCR) or after them (CRD).
bool has_blocks_first(const Conversion& node) {
  const std::string mode = node.text("mode", "DCR");
  if (mode != "DCR" && mode != "CRD") unsupported("unsupported mode '", mode, "'");
  return mode == "DCR";
}

Values convert_depth_and_space(Conversion& node) {
  Value* x = node.input(0);
  require_rank(x, 4, 4);
  const Dim block = node.required<std::int64_t>("blocksize");
  if (block.constant() < 1) invalid("blocksize must be positive");
  const Shape& in = x->shape();
  // From the six axes in the order of depth to [batch, channels, height, block, width, block].
  const std::vector<int> to_space =
      has_blocks_first(node) ? std::vector{0, 3, 4, 1, 5, 2} : std::vector{0, 1, 4, 2, 5, 3};
  const std::vector<int> to_depth = inverse_permutation(to_space);
  if (node.op() == "SpaceToDepth") {
    const Shape space = {in[0], in[1], floor_div(in[2], block), block, floor_div(in[3], block),
                         block};
    return {node.reshape(node.transpose(node.reshape(x, space), to_depth),
                         {in[0], in[1] * block * block, space[2], space[4]})};
  }
  const Shape space = {in[0], floor_div(in[1], block * block), in[2], block, in[3], block};
  return {node.reshape(node.transpose(node.reshape(x, permuted(space, to_depth)), to_space),
                       {in[0], space[1], in[2] * block, in[3] * block})};
}

}  // namespace

OpFamily shape_ops() {
  return {
      {"Constant", convert_constant, 0, "value value_float value_floats value_int value_ints"},
      {"ConstantOfShape", convert_constant_of_shape, 1, "value"},
      {"DepthToSpace", convert_depth_and_space, 1, "blocksize mode"},
      {"Expand", convert_expand, 2},
      {"EyeLike", convert_eye_like, 1, "dtype k"},
      {"Flatten", convert_flatten, 1, "axis"},
      {"Range", convert_range, 3, "stash_type"},
      {"Reshape", convert_reshape, 2, "allowzero"},
      {"Shape", convert_shape, 1, "end start"},
      {"Size", convert_size},
      {"SpaceToDepth", convert_depth_and_space, 1, "blocksize mode"},
      {"Squeeze", convert_squeeze, 2, "axes"},
      {"Tile", convert_tile, 2},
      {"Transpose", convert_transpose, 1, "perm"},
      {"Unsqueeze", convert_unsqueeze, 2, "axes"},
  };
}

}  // namespace fuseline
