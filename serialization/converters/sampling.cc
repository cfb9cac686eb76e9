// Ops that read an image between its pixels, at places that the data gives. GridSample is one
// Gather of all the taps, and a weighted sum.
#include "ops/indexing.h"
#include "ops/regions.h"
#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"

namespace fuseline {
namespace {

using enum PointwiseKind;

Value* size_like(Conversion& node, const Value* like, const Dim& size) {
  return node.cast(node.size(size), like->element());
}

// The pixels that a position reads, and their shares of it.
struct Taps {
  Value* places;  // Of type int64. They may lie outside the image.
  Value* weights;
};

// Keys' kernel with a = -0.75, for distances up to 2.
Value* cubic_shares(Conversion& node, Value* distance) {
  const auto polynomial = [&](std::initializer_list<double> coefficients) {
    Value* sum = nullptr;
    for (const double coefficient : coefficients) {
      Value* term = node.number(distance, coefficient);
      sum = sum != nullptr ? node.add(node.mul(sum, distance), term) : term;
    }
    return sum;
  };
  return node.select(node.less(node.number(distance, 1), distance),
                     polynomial({-0.75, 3.75, -6, 3}), polynomial({1.25, -2.25, 0, 1}));
}

// One tap is the nearest pixel, two are linear and four cubic. They lie along `axis`, where the
// positions have size 1.
Taps taps_around(Conversion& node, Value* positions, int count, int axis) {
  const auto as_places = [&](Value* x) { return node.cast(x, ElementType::kInt64); };
  if (count == 1) return {as_places(node.unary(kRound, positions)), node.number(positions, 1)};
  Value* before = node.unary(kFloor, positions);
  Value* steps = node.sub(node.iota(count, axis, positions->rank()), node.size(count / 2 - 1));
  Value* distance = node.unary(
      kAbs, node.sub(node.sub(positions, before), node.cast(steps, positions->element())));
  return {node.add(as_places(before), steps),
          count == 2 ? node.sub(node.number(distance, 1), distance) : cubic_shares(node, distance)};
}

int grid_tap_count(const Conversion& node) {
  const std::string mode = node.text("mode", "linear");
  if (mode == "nearest") return 1;
  if (mode == "linear" || mode == "bilinear") return 2;
  if (mode == "cubic" || mode == "bicubic") return 4;
  unsupported("unsupported mode '", mode, "'");
}

// -1 and 1 are the centres of the outer pixels if corners are aligned, and else their outer edges.
Dim normalized_span(const Conversion& node, const Dim& extent) {
  return node.flag("align_corners") ? extent - 1 : extent;
}

Value* mirrored_places(Conversion& node, Value* places, const Dim& extent) {
  const Dim span = normalized_span(node, extent);
  Value* phase = node.pointwise(kMod, {places, node.size(max(2 * span, 1))});
  return node.pointwise(kMin, {phase, node.sub(node.size(span + extent - 1), phase)});
}

// The taps of all spatial axes are laid out as [batch, 1, taps..., points].
Values convert_grid_sample(Conversion& node) {
  Value* x = node.input(0);
  require_rank(x, 3, kMostAxes - 1);
  require_rank(node.input(1), x->rank(), x->rank());
  const std::string padding = node.text("padding_mode", "zeros");
  if (padding != "zeros" && padding != "border" && padding != "reflection") {
    unsupported("unsupported padding_mode '", padding, "'");
  }
  const int count = grid_tap_count(node);
  if (count > 1 && !is_real(x->element())) {
    unsupported("interpolating ", name_of(x->element()), " is not supported");
  }
  Value* grid = node.widened(node.input(1));
  const int spatial = x->rank() - 2;
  const Dim batch = x->shape()[0];
  require_equal(batch, grid->shape()[0], "the batch sizes of the input and the grid");
  require_equal(grid->shape().back(), spatial, "the grid's coordinates and the spatial axes");
  Shape layout(x->rank() + 1, 1);
  layout.front() = batch;
  layout.back() = size_between(grid, 1, spatial + 1);

  Value* offsets = node.size(0);
  Value* weights = node.number(grid, 1);
  Value* is_inside = node.scalar(ElementType::kBool, 1);
  for (int axis = 2; axis < x->rank(); ++axis) {
    const Dim& extent = x->shape()[axis];
    Value* given = node.reshape(node.slice(grid, spatial + 1, x->rank() - 1 - axis, 1), layout);
    const Dim span = normalized_span(node, extent);
    Value* doubled = node.mul(node.add(given, node.number(given, 1)), size_like(node, given, span));
    doubled = node.sub(doubled, size_like(node, given, span - extent + 1));
    const Taps taps = taps_around(node, node.mul(doubled, node.number(given, 0.5)), count, axis);
    Value* places = padding == "reflection" ? mirrored_places(node, taps.places, extent)
                                            : lower_clamp_index(node, taps.places, extent);
    offsets = node.add(node.mul(offsets, node.size(extent)), places);
    weights = node.mul(weights, taps.weights);
    is_inside = node.pointwise(kAnd, {is_inside, node.equal(places, taps.places)});
  }

  Shape spread = offsets->shape();
  spread[1] = x->shape()[1];
  Value* terms =
      node.emit(Gather{2, /*is_in_range=*/true},
                {node.reshape(x, {batch, spread[1], size_between(x, 2, x->rank())}),
                 node.reshape(offsets, {batch, 1, size_between(offsets, 2, offsets->rank())})});
  terms = node.reshape(terms, spread);
  if (padding == "zeros") terms = node.select(is_inside, terms, node.number(terms, 0));
  if (count > 1) {
    terms = node.widened(terms);
    terms = node.reduce(ReduceKind::kSum, node.mul(terms, node.cast(weights, terms->element())),
                        axes_between(2, x->rank()));
  }
  Shape shape = {batch, spread[1]};
  shape.insert(shape.end(), grid->shape().begin() + 1, grid->shape().end() - 1);
  return {node.cast(node.reshape(terms, shape), x->element())};
}

// It is no product, which `fast` would round by more than a pixel of a large image.
Values convert_affine_grid(Conversion& node) {
  Value* theta = node.widened(node.input(0));
  require_rank(theta, 3, 3);
  const Shape size = node.known_sizes(node.input(1));
  const int spatial = static_cast<int>(size.size()) - 2;
  if (spatial < 2 || spatial > 3 || theta->shape()[1] != spatial) {
    invalid("theta ", to_string(theta->shape()), " does not suit the size ", to_string(size));
  }
  require_equal(theta->shape()[2], spatial + 1, "the columns of theta and those it must have");
  Shape layout(spatial + 2, 1);
  layout.front() = theta->shape()[0];
  layout.back() = spatial;
  const auto column = [&](int index) {
    return node.reshape(node.slice(theta, 2, index, 1), layout);
  };
  Value* grid = column(spatial);
  for (int axis = 1; axis <= spatial; ++axis) {
    const Dim& extent = size[axis + 1];
    node.graph().assume_nonnegative(extent);
    Value* doubled = node.sub(node.mul(node.iota(extent, axis, spatial + 2), node.size(2)),
                              node.size(extent - 1));
    Value* coordinate = node.div(node.cast(doubled, theta->element()),
                                 size_like(node, theta, max(normalized_span(node, extent), 1)));
    grid = node.add(grid, node.mul(column(spatial - axis), coordinate));
  }
  return {node.cast(grid, node.input(0)->element())};
}

bool has_half_pixel_regions(const Conversion& node) {
  const std::string mode = node.text("coordinate_transformation_mode",
                                     node.opset() < 16 ? "output_half_pixel" : "half_pixel");
  if (mode != "half_pixel" && mode != "output_half_pixel") {
    unsupported("unsupported transformation '", mode, "'");
  }
  return mode == "half_pixel";
}

Values convert_roi_align(Conversion& node) {
  const std::string mode = node.text("mode", "avg");
  if (mode != "avg" && mode != "max") unsupported("unsupported mode '", mode, "'");
  const AlignRegions op = {
      .bins = {node.integer("output_height", 1), node.integer("output_width", 1)},
      .samples = node.integer("sampling_ratio", 0),
      .scale = node.real("spatial_scale", 1),
      .is_half_pixel = has_half_pixel_regions(node),
      .takes_maximum = mode == "max"};
  Value* images = node.cast(node.input(2), ElementType::kInt64);
  return {node.emit(op, {node.input(0), node.widened(node.input(1)),
                         node.reshape(images, {element_count(images->shape())})})};
}

}  // namespace

Value* lower_clamp_index(Conversion& node, Value* places, const Dim& extent) {
  return node.pointwise(kMin, {node.unary(kRelu, places), node.size(extent - 1)});
}

OpFamily sampling_ops() {
  return {
      {"AffineGrid", convert_affine_grid, 2, "align_corners"},
      {"GridSample", convert_grid_sample, 2, "align_corners mode padding_mode",
       "integers only in mode nearest"},
      {"RoiAlign", convert_roi_align, 3,
       "coordinate_transformation_mode mode output_height output_width sampling_ratio "
       "spatial_scale",
       "a sampling_ratio of at most 1,024"},
  };
}

}  // namespace fuseline
