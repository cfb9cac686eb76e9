// The body of a kOuterProductFusion node: for each pair (i, j), the outer products of lhs[s, i] and
// rhs[s, j] are summed over s, flattened and projected.
//
//   outer = Contract(lhs [batch..., s, i, c], rhs [batch..., s, j, d]) -> [batch..., i, j, c, d]
//   sums  = Contract(Reshape(outer), weight [c * d, channels]), in float32
//
// Elementwise ops of the sums' shape then give the one output. Their other operands are inputs or
// constants, each of which has either all of the batch's axes or none.
#pragma once

#include "ops/fused/fusion.h"

namespace fuseline {

constexpr FusionKind kOuterProductFusion = {"outer_product"};

struct OuterProductBody {
  explicit OuterProductBody(const Graph& body);

  Value* lhs = nullptr;
  Value* rhs = nullptr;
  Value* weight = nullptr;
  Value* sums = nullptr;
  Value* result;
  Values sides;  // What the elementwise ops read, but for scalar constants.
};

}  // namespace fuseline
