// Which element of a value is needed at each point of a loop nest. Movement ops compute nothing:
// each turns the map of its result into that of its operand, so a chain of them becomes the index
// of one load. Loop fusion and every back end take their indices from here.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "graph/graph.h"

namespace fuseline {

// An index: `start` plus each variable times its stride.
struct Affine {
  Dim start;
  std::map<int, Dim> strides;  // By variable; none is zero.

  static Affine variable(int id) { return {0, {{id, 1}}}; }

  [[nodiscard]] Dim stride(int id) const {
    const auto found = strides.find(id);
    return found != strides.end() ? found->second : 0;
  }

  // Adds `other` times `factor`.
  Affine& add(const Affine& other, const Dim& factor) {
    if (factor == 0) return *this;
    start = start + other.start * factor;
    for (const auto& [id, step] : other.strides) {
      Dim& sum = strides[id];
      sum = sum + step * factor;
      if (sum == 0) strides.erase(id);
    }
    return *this;
  }

  friend Affine operator+(Affine a, const Dim& b) { return {a.start + b, std::move(a.strides)}; }
  friend Affine operator*(const Affine& a, const Dim& factor) { return Affine().add(a, factor); }
  bool operator==(const Affine&) const = default;
};

// Ranges from 0 to its extent. It is an axis of the nest, or, where a Reshape cuts across the axes,
// the digit `number / unit % extent`.
struct IndexVariable {
  Dim extent;
  std::optional<Affine> number;
  Dim unit = 1;

  bool operator==(const IndexVariable&) const = default;
};

// `index < 0`, or its opposite.
struct IndexTest {
  Affine index;
  bool is_negative;

  bool operator==(const IndexTest&) const = default;
};

// From the variables of an IndexSpace to an element of one value.
struct IndexMap {
  std::vector<Affine> coordinates;
  Affine offset;  // In the dense, row-major value.
  // The element is needed, and its coordinates are in range, only where all of these hold. They
  // pick one part of a Concat.
  std::vector<IndexTest> tests;

  // An axis of size 1 takes coordinate 0 whatever is given, which is all that broadcasting does.
  static IndexMap at(std::vector<Affine> coordinates, const Shape& shape,
                     std::vector<IndexTest> tests = {});

  // Whether the two are proven to lead to the same element.
  bool operator==(const IndexMap& other) const {
    return offset == other.offset && tests == other.tests;
  }
};

// Some digit would not be needed if this axis of the nest were two.
struct AxisCut {
  int axis;
  Dim outer;
  Dim inner;

  // Where `shape` has size 1 along the axis, it has size 1 along both parts.
  [[nodiscard]] Shape applied_to(Shape shape) const;
};

// The variables of one loop nest. Variable i is axis i of its domain, and digits follow as the maps
// come to need them, each after the variables in its number.
class IndexSpace {
 public:
  // Given `sizes`, which outlive the space, the maps hold for those alone, and so more are strided.
  explicit IndexSpace(const Shape& domain, const Sizes* sizes = nullptr);

  // Visits the elements of `shape`, which has as many as the domain, in their order in memory.
  IndexMap in_order(const Shape& shape) { return reshaped(identity_, domain_, bound(shape)); }
  // The same element under another shape.
  IndexMap reshaped(const IndexMap& map, const Shape& from, const Shape& to);
  // Where an elementwise or movement `node` reads an operand, to give its result at `map`.
  IndexMap of_operand(const Node& node, int operand, const IndexMap& map);
  // Where a Reshape or a Transpose puts the element of its operand at `map`.
  IndexMap of_result(const Node& node, const IndexMap& map);

  // Whether `index` is free of digits, and so has one stride along each axis.
  [[nodiscard]] bool is_strided(const Affine& index) const;
  [[nodiscard]] Shape strides_of(const Affine& index) const;

  [[nodiscard]] const Shape& domain() const { return domain_; }
  [[nodiscard]] const IndexMap& identity() const { return identity_; }
  [[nodiscard]] const std::vector<IndexVariable>& variables() const { return variables_; }
  // The first cut that would have saved a digit. A caller may make it and start again.
  [[nodiscard]] const std::optional<AxisCut>& wanted_cut() const { return wanted_cut_; }

 private:
  [[nodiscard]] Dim bound(const Dim& size) const;
  [[nodiscard]] Shape bound(Shape shape) const;
  [[nodiscard]] IndexMap of_part(const Node& concat, int part, const IndexMap& map) const;
  IndexMap across_reshape(const IndexMap& map, const Shape& from, const Shape& to);
  Affine digit(const Affine& number, const Dim& unit, const Dim& extent, bool is_outermost);
  [[nodiscard]] bool stays_below(const Affine& index, const Dim& limit) const;
  void consider_cut(int axis, const Dim& stride, const Dim& boundary);

  const Sizes* sizes_;
  Shape domain_;
  IndexMap identity_;
  std::vector<IndexVariable> variables_;
  std::optional<AxisCut> wanted_cut_;
};

}  // namespace fuseline
