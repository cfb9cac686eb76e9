// Attention and rotary embeddings, spelled out as products, a softmax and pointwise ops.
#include <cmath>
#include <limits>

#include "ops/contract.h"
#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"

namespace fuseline {
namespace {

constexpr double kMaskedScore = -std::numeric_limits<double>::infinity();
const std::vector<int> kSwapHeadsAndTokens = {0, 2, 1, 3};

// From [batch, tokens, heads * width] to [batch, heads, tokens, width], unless it is that already.
Value* split_heads(Conversion& node, Value* x, const char* attribute) {
  require_rank(x, 3, 4);
  if (x->rank() == 4) return x;
  const auto heads = node.required<std::int64_t>(attribute);
  if (heads < 1) invalid(attribute, " must be positive");
  const Shape& shape = x->shape();
  return node.transpose(node.reshape(x, {shape[0], shape[1], heads, floor_div(shape[2], heads)}),
                        kSwapHeadsAndTokens);
}

// Back to the layout of input 0.
Value* join_heads(Conversion& node, Value* x) {
  if (node.input(0)->rank() == 4) return x;
  const Shape& shape = x->shape();
  return node.reshape(node.transpose(x, kSwapHeadsAndTokens),
                      {shape[0], shape[2], shape[1] * shape[3]});
}

// A product for each head of `x`. A group of them shares a head of `shared`, whose axes are
// `letters`.
Value* grouped_matmul(Conversion& node, Value* x, Value* shared, const char* letters) {
  const Shape& shape = x->shape();
  const Dim& groups = shared->shape()[1];
  if (groups == shape[1]) return node.emit(Contract{"bhqk", letters, "bhqn"}, {x, shared});
  Value* grouped =
      node.reshape(x, {shape[0], groups, floor_div(shape[1], groups), shape[2], shape[3]});
  Value* product = node.emit(Contract{"bhgqk", letters, "bhgqn"}, {grouped, shared});
  return node.reshape(product, {shape[0], shape[1], shape[2], product->shape().back()});
}

Value* hide_scores(Conversion& node, Value* scores, Value* is_hidden) {
  return node.select(is_hidden, node.number(scores, kMaskedScore), scores);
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
    Value* x = split_heads(node, node.input(input), "kv_num_heads");
    Value* past = node.optional_input(past_input);
    return past != nullptr ? node.concat({past, x}, 2) : x;
  };
  Value* query = split_heads(node, node.input(0), "q_num_heads");
  Value* key = with_past(1, 4);
  Value* value = with_past(2, 5);
  const std::optional<float> stated = node.find<float>("scale");
  const double scale = stated ? *stated : 1 / std::sqrt(query->shape()[3].constant());

  Value* raw = grouped_matmul(node, node.mul(query, node.number(query, scale)), key, "bhnk");
  Value* capped = raw;
  if (const float cap = node.real("softcap", 0); cap != 0) {
    Value* limit = node.number(raw, cap);
    capped = node.mul(node.unary(PointwiseKind::kTanh, node.div(raw, limit)), limit);
  }
  Value* mask = node.optional_input(3);
  Value* masked = apply_positional_masks(
      node, mask != nullptr ? apply_attention_mask(node, capped, mask) : capped);
  Value* weights = attention_weights(node, masked, masked != capped);
  Value* result = grouped_matmul(node, node.cast(weights, value->element()), value, "bhkn");

  const Values stages = {raw, capped, masked, weights};
  const std::int64_t shown = node.integer("qk_matmul_output_mode", 0);
  if (shown < 0 || shown >= std::ssize(stages)) invalid("no such qk_matmul_output_mode: ", shown);
  return {join_heads(node, node.cast(result, query->element())), key, value, stages[shown]};
}

// Rotates pairs of elements: neighbours if interleaved, and otherwise one from each half.
Values convert_rotary_embedding(Conversion& node) {
  Value* x = split_heads(node, node.input(0), "num_heads");
  const Dim width = x->shape()[3];
  const std::int64_t stated = node.integer("rotary_embedding_dim", 0);
  const Dim rotated = stated != 0 ? stated : width;
  const Dim pairs = floor_div(rotated, 2);
  const auto table = [&](int input) {
    Value* positions = node.optional_input(3);
    Value* rows = positions != nullptr ? lower_take(node, node.input(input), positions, 0)
                                       : node.input(input);
    require_rank(rows, 3, 3);
    return node.insert_axis(node.slice(rows, 2, 0, pairs), 1);
  };
  Value* cosine = table(1);
  Value* sine = table(2);
  const bool interleaved = node.flag("interleaved");
  Value* first = node.slice(x, 3, 0, pairs, interleaved ? 2 : 1);
  Value* second = node.slice(x, 3, interleaved ? 1 : pairs, pairs, interleaved ? 2 : 1);
  const int side = interleaved ? 4 : 3;
  Value* both = node.concat(
      {node.insert_axis(node.sub(node.mul(first, cosine), node.mul(second, sine)), side),
       node.insert_axis(node.add(node.mul(first, sine), node.mul(second, cosine)), side)},
      side);
  Shape shape = x->shape();
  shape[3] = rotated;
  Values parts = {node.reshape(both, shape)};
  if (rotated != width) parts.push_back(node.slice(x, 3, rotated, width - rotated));
  return {join_heads(node, node.concat(parts, 3))};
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
