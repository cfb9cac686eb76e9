// Which element of a value is needed at an index of the index space, and how that carries through
// a Reshape.
#pragma once

#include <optional>
#include <vector>

#include "backends/cuda/codegen/loop_nest.h"

namespace fuseline::cuda {

struct ElementIndex {
  std::vector<Affine> coordinates;
  Affine offset;
  // The element is needed, and the coordinates are in range, only where these hold.
  std::vector<IndexTest> tests;

  static ElementIndex at(std::vector<Affine> coordinates, const Shape& shape,
                         std::vector<IndexTest> tests = {});
};

// Indices would be affine if this axis were two.
struct AxisCut {
  int axis;
  Dim outer;
  Dim inner;
};

// The variables of one attempt to trace a body.
struct IndexSpace {
  std::vector<IndexVariable> variables;
  std::optional<AxisCut> wanted_cut;

  // The same element under another shape. Adds digits where its coordinates are not affine.
  ElementIndex reshape(const ElementIndex& place, const Shape& from, const Shape& to);
  // Whether `index` is free of digits.
  [[nodiscard]] bool is_affine(const Affine& index) const;

 private:
  Affine digit(const Affine& number, const Dim& unit, const Dim& extent, bool is_outermost);
  [[nodiscard]] bool is_below(const Affine& index, const Dim& bound) const;
  void consider_cut(int axis, const Dim& stride, const Dim& boundary);
};

}  // namespace fuseline::cuda
