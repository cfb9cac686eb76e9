#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "graph/dim.h"
#include "graph/element_type.h"

namespace fuseline {

using Shape = absl::InlinedVector<Dim, 4>;
// A shape whose sizes are known; also strides, and the coordinates of an element.
using Extents = std::vector<std::int64_t>;

Dim element_count(std::span<const Dim> shape);
// Throws if an extent is negative or the product overflows.
std::int64_t element_count(std::span<const std::int64_t> extents);

Shape shape_of(const Extents& extents);
Extents evaluate(const Shape& shape, const Sizes& sizes);
bool is_static(const Shape& shape);

// The strides of dense row-major data, in elements.
Shape dense_strides(const Shape& shape);
Extents dense_strides(const Extents& extents);

// "[batch,n,128]"
std::string to_string(const Shape& shape);
std::string to_string(const Extents& extents);

// The type of a value: a dense row-major tensor of known rank.
struct Type {
  ElementType element = ElementType::kFloat32;
  Shape shape;

  [[nodiscard]] int rank() const { return static_cast<int>(shape.size()); }
  [[nodiscard]] Dim bytes() const { return element_count(shape) * size_of(element); }
  // "float32[batch,n,128]"
  [[nodiscard]] std::string to_string() const;
  bool operator==(const Type&) const = default;
};

using Types = std::vector<Type>;

inline Type type_of(const Tensor& tensor) { return {tensor.type(), shape_of(tensor.shape())}; }

}  // namespace fuseline
