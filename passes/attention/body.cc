#include "passes/attention/body.h"

#include <algorithm>
#include <limits>

#include "graph/host_tensor.h"
#include "ops/contract.h"
#include "ops/movement.h"
#include "ops/source.h"
#include "ops/strided_view.h"
#include "passes/match.h"

namespace fuseline {
namespace {

using namespace match;
using enum PointwiseKind;

Pattern minus_infinity() { return number(-std::numeric_limits<double>::infinity()); }

Value* before_cast(Value* value) {
  return value->defined_by<Cast>() != nullptr ? value->source() : value;
}

// The positions along the axis that is `from_end` before the last.
Pattern positions(int from_end) {
  return when([from_end](const Value* value) {
    return value->defined_by<Reshape>() != nullptr &&
           value->source()->defined_by<Iota>() != nullptr &&
           value->shape().rbegin()[from_end] == value->source()->shape()[0];
  });
}

void take_causal_mask(AttentionBody& parts) {
  const Pattern size = when([](const Value* value) {
    return value->defined_by<Reshape>() != nullptr &&
           value->source()->defined_by<SizeValue>() != nullptr;
  });
  Value* offset = nullptr;
  Value* visible = nullptr;
  const Pattern sees =
      op(kLessOrEqual, {positions(0), op(kAdd, {positions(1), bind(offset, size)})});
  if (!matches(parts.scores, op(kSelect, {sees, bind(visible), minus_infinity()}))) return;
  parts.causal_offset = offset->source()->defined_by<SizeValue>()->size;
  parts.scores = visible;
}

}  // namespace

BlindQueries blind_queries_of(Value* weights) {
  Value* kept = nullptr;
  if (!matches(weights, op(kSelect, {anything(), number(0), bind(kept)})) ||
      before_cast(kept)->defined_by<Softmax>() == nullptr) {
    return BlindQueries::kNone;
  }
  Value* softmax = before_cast(kept);
  const Pattern scores = when([&](const Value* value) {
    return value == softmax->source() || value == before_cast(softmax->source());
  });
  if (matches(weights->source(),
              op(kEqual, {row_reduction(ReduceKind::kMax, scores), minus_infinity()}))) {
    return BlindQueries::kAllHidden;
  }
  return matches(weights->source(), op(kNot, {op(kEqual, {bind(kept), bind(kept)})}))
             ? BlindQueries::kAnyNan
             : BlindQueries::kNone;
}

AttentionBody analyze_attention(const Graph& body) {
  AttentionBody parts = {};
  parts.result = body.outputs().front();
  if (parts.result->defined_by<Transpose>() != nullptr) parts.result = parts.result->source();
  Value* mixed = parts.result;
  if (is_pointwise(mixed, kMul)) {
    parts.gate = mixed->source(1);
    mixed = mixed->source(0);
  }
  parts.value = mixed->source(1);
  Value* weights = before_cast(mixed->source(0));
  parts.blind = blind_queries_of(weights);
  parts.scores = (parts.blind == BlindQueries::kNone ? weights : weights->source(2))->source();
  take_causal_mask(parts);

  const Node& products = **std::ranges::find_if(body.nodes(), &Node::as<Contract>);
  parts.products = products.result();
  parts.scale = products.as<Contract>()->scale;
  parts.query = products.operand(0);
  parts.key = products.operand(1);
  for (Value* operand : {parts.query, parts.key, parts.value, parts.gate}) {
    if (operand != nullptr && view_for_reading(operand).strides.back() != 1) {
      internal_error("an attention's channels do not lie side by side");
    }
  }
  const Shape& shape = parts.products->shape();
  parts.batch.assign(shape.begin(), shape.end() - 2);
  parts.queries = shape[shape.size() - 2];
  parts.keys = shape.back();
  parts.key_width = parts.key->shape().back().constant();
  parts.value_width = parts.value->shape().back().constant();
  return parts;
}

}  // namespace fuseline
