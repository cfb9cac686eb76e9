// Ops whose every element depends only on the operands' elements at the same place.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>

#include "graph/graph.h"
#include "ops/scalar_functions.h"

namespace fuseline {

enum class PointwiseKind : std::uint8_t {
#define FUSELINE_POINTWISE_KIND(kind, ...) k##kind,
  FUSELINE_POINTWISE_TABLE(FUSELINE_POINTWISE_KIND)
#undef FUSELINE_POINTWISE_KIND
};

// The name of the kind's template in fuseline::scalar.
const char* scalar_function_name(PointwiseKind kind);

// A row of the table in scalar_functions.h. The operands have one rank, and broadcast along the
// axes whose size is the constant 1.
struct Pointwise {
  PointwiseKind kind;

  static constexpr OpTraits kTraits = {.is_elementwise = true};
  [[nodiscard]] std::string name() const;
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
  Range range(const Node& node, RangeFinder& finder) const;
};

// Reals round to nearest, or truncate and saturate to an integer; integers wrap; bool is "not
// zero".
struct Cast {
  ElementType to;

  static constexpr OpTraits kTraits = {.is_elementwise = true};
  static std::string name() { return "Cast"; }
  [[nodiscard]] std::string attributes() const { return name_of(to); }
  [[nodiscard]] Types infer(const Types& operands) const;
  static void evaluate(const Evaluation& evaluation);
  static Range range(const Node& node, RangeFinder& finder);
};

// The shape that operands of one rank broadcast to.
Shape broadcast_shape(const Types& operands);

inline bool is_elementwise(const Node& node) { return node.op().traits().is_elementwise; }

inline bool is_pointwise(const Value* value, PointwiseKind kind) {
  const auto* op = value->defined_by<Pointwise>();
  return op != nullptr && op->kind == kind;
}

}  // namespace fuseline
