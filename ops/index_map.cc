#include "ops/index_map.h"

#include <algorithm>

#include "ops/movement.h"

namespace fuseline {
namespace {

// `quotient * divisor + rest` is the dividend. A symbolic one is divided wholly or not at all.
struct SizeDivision {
  Dim quotient;
  Dim rest;
};

SizeDivision divide_size(const Dim& a, const Dim& b) {
  if (b == 0) return {0, a};
  if (a.is_constant() && b.is_constant()) {
    return {a.constant() / b.constant(), a.constant() % b.constant()};
  }
  const Dim quotient = floor_div(a, b);
  return quotient * b == a ? SizeDivision{quotient, 0} : SizeDivision{0, a};
}

}  // namespace

IndexMap IndexMap::at(std::vector<Affine> coordinates, const Shape& shape,
                      std::vector<IndexTest> tests) {
  const Shape strides = dense_strides(shape);
  Affine offset;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) coordinates[axis] = {};
    offset.add(coordinates[axis], strides[axis]);
  }
  return {std::move(coordinates), std::move(offset), std::move(tests)};
}

Shape AxisCut::applied_to(Shape shape) const {
  const bool is_unit = shape[axis] == 1;
  shape[axis] = is_unit ? 1 : inner;
  shape.insert(shape.begin() + axis, is_unit ? 1 : outer);
  return shape;
}

IndexSpace::IndexSpace(const Shape& domain, const Sizes* sizes)
    : sizes_(sizes), domain_(bound(domain)) {
  std::vector<Affine> axes;
  for (const Dim& extent : domain_) {
    axes.push_back(Affine::variable(static_cast<int>(variables_.size())));
    variables_.push_back({extent});
  }
  identity_ = IndexMap::at(std::move(axes), domain_);
}

Dim IndexSpace::bound(const Dim& size) const {
  return sizes_ != nullptr ? size.evaluate(*sizes_) : size;
}

Shape IndexSpace::bound(Shape shape) const {
  for (Dim& size : shape) size = bound(size);
  return shape;
}

IndexMap IndexSpace::of_operand(const Node& node, int operand, const IndexMap& map) {
  if (node.as<Concat>() != nullptr) return of_part(node, operand, map);
  const Shape from = bound(node.result()->shape());
  const Shape to = bound(node.operand(operand)->shape());
  if (node.as<Reshape>() != nullptr) return across_reshape(map, from, to);
  std::vector<Affine> coordinates = map.coordinates;
  if (const auto* transpose = node.as<Transpose>()) {
    coordinates = permuted(coordinates, inverse_permutation(transpose->permutation));
  } else if (const auto* slice = node.as<Slice>()) {
    coordinates[slice->axis] = coordinates[slice->axis] * slice->step + bound(slice->start);
  } else if (from == to) {
    return {std::move(coordinates), map.offset, map.tests};
  }
  return IndexMap::at(std::move(coordinates), to, map.tests);
}

IndexMap IndexSpace::of_part(const Node& concat, int part, const IndexMap& map) const {
  const int axis = concat.as<Concat>()->axis;
  const Shape shape = bound(concat.operand(part)->shape());
  std::vector<Affine> coordinates = map.coordinates;
  Dim& start = coordinates[axis].start;
  for (int i = 0; i < part; ++i) start = start - bound(concat.operand(i)->shape()[axis]);
  std::vector<IndexTest> tests = map.tests;
  if (part > 0) tests.push_back({coordinates[axis], false});
  if (part + 1 < std::ssize(concat.operands())) {
    tests.push_back({coordinates[axis] + (0 - shape[axis]), true});
  }
  return IndexMap::at(std::move(coordinates), shape, std::move(tests));
}

IndexMap IndexSpace::of_result(const Node& node, const IndexMap& map) {
  const Shape to = bound(node.result()->shape());
  const auto* transpose = node.as<Transpose>();
  if (transpose == nullptr) return across_reshape(map, bound(node.operand(0)->shape()), to);
  return IndexMap::at(permuted(map.coordinates, transpose->permutation), to, map.tests);
}

// Starting again from the domain undoes any digits that earlier reshapes needed.
IndexMap IndexSpace::across_reshape(const IndexMap& map, const Shape& from, const Shape& to) {
  const bool is_in_order = map == identity_ && element_count(from) == element_count(domain_);
  return is_in_order ? in_order(to) : reshaped(map, from, to);
}

IndexMap IndexSpace::reshaped(const IndexMap& map, const Shape& from, const Shape& to) {
  const Shape from_strides = dense_strides(from);
  const Shape to_strides = dense_strides(to);
  std::vector<std::optional<Affine>> unchanged(to.size());
  Affine rest;  // The offset, less the axes that both shapes have.
  for (std::size_t axis = 0; axis < from.size(); ++axis) {
    std::size_t same = 0;
    while (same < to.size() && (to[same] != from[axis] || to_strides[same] != from_strides[axis])) {
      ++same;
    }
    if (same < to.size()) {
      unchanged[same] = map.coordinates[axis];
    } else {
      rest.add(map.coordinates[axis], from_strides[axis]);
    }
  }

  IndexMap result = {std::vector<Affine>(to.size()), map.offset, map.tests};
  bool is_outermost = true;
  for (std::size_t axis = 0; axis < to.size(); ++axis) {
    if (to[axis] == 1) continue;
    const std::optional<Affine>& known = unchanged[axis];
    result.coordinates[axis] =
        known ? *known : digit(rest, to_strides[axis], to[axis], is_outermost);
    is_outermost = is_outermost && known;
  }
  return result;
}

bool IndexSpace::is_strided(const Affine& index) const {
  return index.strides.empty() || index.strides.rbegin()->first < std::ssize(domain_);
}

Shape IndexSpace::strides_of(const Affine& index) const {
  Shape strides(domain_.size());
  for (const auto& [axis, stride] : index.strides) strides.at(axis) = stride;
  return strides;
}

// `number / unit % extent`. Each term splits into parts above, within and below the digit, and the
// digit is the sum of those within it if no sum carries into the next.
Affine IndexSpace::digit(const Affine& number, const Dim& unit, const Dim& extent,
                         bool is_outermost) {
  Affine within;
  Affine below;
  const auto split_term = [&](const Affine& term, const Dim& factor) {
    const auto [units, rest] = divide_size(factor, unit);
    within.add(term, is_outermost ? units : divide_size(units, extent).rest);
    below.add(term, rest);
  };
  split_term({1}, number.start);
  for (const auto& [id, stride] : number.strides) split_term(Affine::variable(id), stride);
  const bool has_no_carry = below == Affine{} || stays_below(below, unit);
  if (has_no_carry && (is_outermost || stays_below(within, extent))) return within;

  for (const auto& [id, stride] : number.strides) {
    const Dim step = stride.is_nonnegative() ? stride : 0 - stride;
    consider_cut(id, step, unit);
    consider_cut(id, step, unit * extent);
  }
  const IndexVariable wanted = {extent, number, unit};
  const auto id = std::ranges::find(variables_, wanted) - variables_.begin();
  if (id == std::ssize(variables_)) variables_.push_back(wanted);
  return Affine::variable(static_cast<int>(id));
}

// Whether 0 <= index < limit is proven at every point.
bool IndexSpace::stays_below(const Affine& index, const Dim& limit) const {
  Dim lowest = index.start;
  Dim highest = index.start;
  for (const auto& [id, stride] : index.strides) {
    if (!stride.is_nonnegative() && !(0 - stride).is_nonnegative()) return false;
    Dim& end = stride.is_nonnegative() ? highest : lowest;
    end = end + stride * (variables_[id].extent - 1);
  }
  return lowest.is_nonnegative() && (limit - 1 - highest).is_nonnegative();
}

void IndexSpace::consider_cut(int axis, const Dim& stride, const Dim& boundary) {
  if (wanted_cut_ || variables_[axis].number || !stride.is_nonnegative()) return;
  const SizeDivision inner = divide_size(boundary, stride);
  if (inner.rest != 0 || inner.quotient == 1) return;
  const SizeDivision outer = divide_size(variables_[axis].extent, inner.quotient);
  if (outer.rest == 0 && outer.quotient != 1 && outer.quotient != 0) {
    wanted_cut_ = {axis, outer.quotient, inner.quotient};
  }
}

}  // namespace fuseline
