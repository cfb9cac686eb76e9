// Channel-major layout, in which a contraction for each channel is a plain batched matrix product.
#pragma once

#include <string>

#include "graph/op.h"

namespace fuseline {

// Both sides of a plane are padded to a multiple of this.
constexpr std::int64_t kPlanePadding = 16;

// [..., R, S, C] -> [C, ..., padded R, padded S]. The padding is zero.
struct ToPlanes {
  std::int64_t dropped = 0;  // The last channels, which only filled a kernel's tile.

  static std::string name() { return "ToPlanes"; }
  [[nodiscard]] std::string attributes() const {
    return dropped == 0 ? "" : absl::StrCat("dropped=", dropped);
  }
  [[nodiscard]] Types infer(const Types& operands) const;
  static void evaluate(const Evaluation& evaluation);
  Values expand(Builder& builder, const Values& operands) const;
};

// The inverse: [C, ..., padded R, padded S] -> `shape`, which is [..., R, S, C].
struct FromPlanes {
  Shape shape;

  static std::string name() { return "FromPlanes"; }
  [[nodiscard]] std::string attributes() const { return to_string(shape); }
  [[nodiscard]] Types infer(const Types& operands) const;
  static void evaluate(const Evaluation& evaluation);
  Values expand(Builder& builder, const Values& operands) const;
};

// The shape that ToPlanes gives.
Shape planes_shape(const Shape& shape);

}  // namespace fuseline
