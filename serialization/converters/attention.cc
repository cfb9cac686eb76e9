// Attention and rotary embeddings, spelled out as products, a softmax and pointwise ops.
#include "serialization/converters/attention_parts.h"
#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"

namespace fuseline {
namespace {

// An input of 4 axes is heads already.
Value* as_heads(Conversion& node, Value* x, const char* attribute) {
  require_rank(x, 3, 4);
  return x->rank() == 4 ? x : split_heads(node, x, head_count(node, attribute));
}

Value* in_layout_of_input(Conversion& node, Value* heads) {
  return node.input(0)->rank() == 4 ? heads : join_heads(node, heads);
}

// A mask that is too short hides the keys after it. That rule came with opset 24, before which a
// last axis of size 1 is broadcast like any other.
Value* apply_attention_mask(Conversion& node, Value* scores, Value* mask) {
  mask = node.with_rank(mask, 4);
  const bool is_bool = mask->element() == ElementType::kBool;
  const Dim width = mask->shape()[3];
  const Dim missing = scores->shape()[3] - width;
  if (width == 1 ? node.opset() >= 24 && missing != -1 : missing.is_nonnegative()) {
    node.graph().assume_nonnegative(missing);
    mask = lower_constant_pad(node, mask, 3, 0, missing,
                              node.number(mask, is_bool ? 0 : kMaskedScore));
  }
  return is_bool ? node.select(mask, scores, node.number(scores, kMaskedScore))
                 : node.add(scores, node.cast(mask, scores->element()));
}

// Hides keys by where they are: padding, the future, and what lies outside the window.
Value* apply_positional_masks(Conversion& node, Value* scores) {
  const Dim queries = scores->shape()[2];
  Value* key = node.iota(scores->shape()[3], 3, 4);
  const Value* past = node.optional_input(4);
  Value* offset = node.size(past != nullptr ? past->shape()[2] : 0);
  if (Value* lengths = node.optional_input(6)) {
    lengths = node.along(lengths, 0, 4);
    scores = hide_scores(node, scores, node.pointwise(PointwiseKind::kLessOrEqual, {lengths, key}));
    if (past == nullptr) offset = node.sub(lengths, node.size(queries));
  }
  Value* lead = node.sub(key, node.add(node.iota(queries, 2, 4), offset));
  const std::int64_t right = node.flag("is_causal") ? 0 : node.integer("right_window_size", -1);
  const std::int64_t left = node.integer("left_window_size", -1);
  if (right >= 0) scores = hide_scores(node, scores, node.less(node.size(right), lead));
  if (left >= 0) scores = hide_scores(node, scores, node.less(lead, node.size(-left)));
  return scores;
}

// A query that sees no key attends to nothing.
Value* attention_weights(Conversion& node, Value* scores, bool is_masked) {
  const std::int64_t code = node.integer("softmax_precision", 0);
  Value* precise = code != 0 ? node.cast(scores, element_type_from_onnx(code)) : scores;
  Value* weights = node.cast(lower_softmax(node, precise, 3, false), scores->element());
  if (!is_masked) return weights;
  Value* sees_nothing =
      node.equal(node.reduce(ReduceKind::kMax, scores, {3}), node.number(scores, kMaskedScore));
  return node.select(sees_nothing, node.number(weights, 0), weights);
}

Values convert_attention(Conversion& node) {
  const auto with_past = [&](int input, int past_input) {
    Value* x = as_heads(node, node.input(input), "kv_num_heads");
    Value* past = node.optional_input(past_input);
    return past != nullptr ? node.concat({past, x}, 2) : x;
  };
  Value* query = as_heads(node, node.input(0), "q_num_heads");
  Value* key = with_past(1, 4);
  Value* value = with_past(2, 5);

  Value* raw = attention_scores(node, query, key, node.find<float>("scale"));
  Value* capped = cap_scores(node, raw);
  Value* mask = node.optional_input(3);
  Value* masked = apply_positional_masks(
      node, mask != nullptr ? apply_attention_mask(node, capped, mask) : capped);
  Value* weights = attention_weights(node, masked, masked != capped);
  Value* result = weigh_values(node, weights, value);

  const Values stages = {raw, capped, masked, weights};
  const std::int64_t shown = node.integer("qk_matmul_output_mode", 0);
  if (shown < 0 || shown >= std::ssize(stages)) invalid("no such qk_matmul_output_mode: ", shown);
  return {in_layout_of_input(node, node.cast(result, query->element())), key, value, stages[shown]};
}

Values convert_rotary_embedding(Conversion& node) {
  Value* x = as_heads(node, node.input(0), "num_heads");
  const std::int64_t stated = node.integer("rotary_embedding_dim", 0);
  const Dim pairs = floor_div(stated != 0 ? stated : x->shape()[3], 2);
  const auto table = [&](int input) {
    Value* positions = node.optional_input(3);
    Value* rows = positions != nullptr ? lower_take(node, node.input(input), positions, 0)
                                       : node.input(input);
    require_rank(rows, 3, 3);
    return node.slice(rows, 2, 0, pairs);
  };
  Value* cosine = table(1);
  return {
      in_layout_of_input(node, rotate_heads(node, x, cosine, table(2), node.flag("interleaved")))};
}

}  // namespace

OpFamily attention_ops() {
  return {
      {"Attention", convert_attention, 7,
       "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode "
       "right_window_size scale softcap softmax_precision"},
      {"RotaryEmbedding", convert_rotary_embedding, 4,
       "interleaved num_heads rotary_embedding_dim"},
  };
}

}  // namespace fuseline
