// The body of an attention fusion. Whatever the model's spelling, it has these steps:
//
//   products = scale * query . key          [batch..., queries, keys], in float32
//   scores   = any elementwise function of the products and of side values, in float32
//   if causal, a key past `query + causal_offset` scores minus infinity
//   weights  = Softmax(scores), with zeros for blind queries, and cast to the type of `value`
//   result   = weights . value, times any gate
//
// The one output is the result, or a Transpose of it that keeps the last axis.
//
// A view is a chain of movement ops on an input of the body that has an offset and strides.
// `query`, `key`, `value` and `gate` are views of one type, which is float32 or a 16-bit real. They
// have all of the batch axes, and stride 1 along their last axis, whose size is fixed.
//
// A side value has the rank of the scores, and size 1 where it is broadcast. It is a view of any
// type, a constant of one element, a Reshape of a SizeValue, or a Reshape of an Iota along one
// axis.
#pragma once

#include <cstdint>
#include <optional>

#include "ops/fused/fusion.h"

namespace fuseline {

// The queries whose weights are all zero, where a plain Softmax would give NaN.
enum class BlindQueries : std::uint8_t {
  kNone,
  kAllHidden,  // Those whose scores are all minus infinity.
  kAnyNan,     // Also those with a score that is NaN or plus infinity.
};

constexpr FusionKind kAttentionFusion = {"attention"};

struct AttentionBody {
  Shape batch;  // It may have no axes.
  Dim queries;
  Dim keys;
  std::int64_t key_width;
  std::int64_t value_width;

  Value* query;  // [batch..., queries, key_width]
  Value* key;    // [batch..., keys, key_width]
  Value* value;  // [batch..., keys, value_width]
  Value* gate;   // [batch..., queries, value_width], or null.

  double scale;
  Value* products;
  Value* scores;  // Before the causal mask. It is `products` itself if nothing comes between.
  // Nothing needs to be read of a key, or of its value, for a query that this hides it from.
  std::optional<Dim> causal_offset;
  BlindQueries blind;
  Value* result;  // [batch..., queries, value_width], after the gate.
};

AttentionBody analyze_attention(const Graph& body);

// Which queries `weights` sets to zero, if it is a Select between zero and the result of a Softmax.
BlindQueries blind_queries_of(Value* weights);

}  // namespace fuseline
