#include "backends/cuda/codegen/element_index.h"

#include <algorithm>

namespace fuseline::cuda {
namespace {

std::optional<Dim> exact_quotient(const Dim& a, const Dim& b) {
  if (b == 0) return std::nullopt;
  const Dim quotient = floor_div(a, b);
  return quotient * b == a ? std::optional(quotient) : std::nullopt;
}

}  // namespace

ElementIndex ElementIndex::at(std::vector<Affine> coordinates, const Shape& shape,
                              std::vector<IndexTest> tests) {
  const Shape strides = dense_strides(shape);
  Affine offset;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) coordinates[axis] = {};
    offset += coordinates[axis] * strides[axis];
  }
  return {std::move(coordinates), std::move(offset), std::move(tests)};
}

ElementIndex IndexSpace::reshape(const ElementIndex& place, const Shape& from, const Shape& to) {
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
      unchanged[same] = place.coordinates[axis];
    } else {
      rest += place.coordinates[axis] * from_strides[axis];
    }
  }

  ElementIndex result = {std::vector<Affine>(to.size()), place.offset, place.tests};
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

bool IndexSpace::is_affine(const Affine& index) const {
  return std::ranges::none_of(
      index.strides, [&](const auto& term) { return variables[term.first].number.has_value(); });
}

// `number / unit % extent`. It is affine if each term lies wholly above, within or below the digit,
// and no sum carries into the next.
Affine IndexSpace::digit(const Affine& number, const Dim& unit, const Dim& extent,
                         bool is_outermost) {
  Affine within;
  Affine below;
  const auto sort_term = [&](const Affine& term, const Dim& factor) {
    if (!is_outermost && exact_quotient(factor, unit * extent)) return;
    if (const std::optional<Dim> units = exact_quotient(factor, unit)) {
      within += term * *units;
    } else {
      below += term * factor;
    }
  };
  sort_term({1}, number.start);
  for (const auto& [id, stride] : number.strides) sort_term(Affine::variable(id), stride);
  const bool has_no_carry = below == Affine{} || is_below(below, unit);
  if (has_no_carry && (is_outermost || is_below(within, extent))) return within;

  for (const auto& [id, stride] : number.strides) {
    consider_cut(id, stride, unit);
    consider_cut(id, stride, unit * extent);
  }
  variables.push_back({extent, number, unit});
  return Affine::variable(static_cast<int>(variables.size()) - 1);
}

bool IndexSpace::is_below(const Affine& index, const Dim& bound) const {
  Dim largest = index.start;
  for (const auto& [id, stride] : index.strides) {
    if (!stride.is_nonnegative()) return false;
    largest = largest + stride * (variables[id].extent - 1);
  }
  return index.start.is_nonnegative() && (bound - 1 - largest).is_nonnegative();
}

void IndexSpace::consider_cut(int axis, const Dim& stride, const Dim& boundary) {
  if (wanted_cut || variables[axis].number || !stride.is_nonnegative()) return;
  const std::optional<Dim> inner = exact_quotient(boundary, stride);
  if (!inner || *inner == 1) return;
  const std::optional<Dim> outer = exact_quotient(variables[axis].extent, *inner);
  if (outer && *outer != 1) wanted_cut = {axis, *outer, *inner};
}

}  // namespace fuseline::cuda
