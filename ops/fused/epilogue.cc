#include "ops/fused/epilogue.h"

#include "ops/pointwise.h"

namespace fuseline {

EpilogueFusion EpilogueFusion::of_body(const Graph& body) {
  EpilogueFusion fusion = {};
  const Value* value = body.outputs().at(0);
  fusion.relu = is_pointwise(value, PointwiseKind::kRelu);
  if (fusion.relu) value = value->source();
  if (is_pointwise(value, PointwiseKind::kAdd)) {
    const int bias_side = value->source(0)->producer() == nullptr ? 0 : 1;
    fusion.bias = value->source(bias_side)->index();
    value = value->source(1 - bias_side);
  }
  fusion.anchor = value->producer();
  fusion.operands = {value->source(0)->index(), value->source(1)->index()};
  return fusion;
}

}  // namespace fuseline
