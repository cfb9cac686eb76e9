#include "serialization/converters/attention_parts.h"

#include <cmath>

#include "ops/contract.h"

namespace fuseline {
namespace {

Value* swap_heads_and_tokens(Conversion& node, Value* x) { return node.transpose(x, {0, 2, 1, 3}); }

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

}  // namespace

std::int64_t head_count(const Conversion& node, const char* attribute) {
  const auto heads = node.required<std::int64_t>(attribute);
  if (heads < 1) invalid(attribute, " must be positive");
  return heads;
}

Value* split_heads(Conversion& node, Value* x, const Dim& heads) {
  require_rank(x, 3, 3);
  const Shape& shape = x->shape();
  return swap_heads_and_tokens(
      node, node.reshape(x, {shape[0], shape[1], heads, floor_div(shape[2], heads)}));
}

Value* join_heads(Conversion& node, Value* x) {
  const Shape& shape = x->shape();
  return node.reshape(swap_heads_and_tokens(node, x), {shape[0], shape[2], shape[1] * shape[3]});
}

Value* attention_scores(Conversion& node, Value* query, Value* key, std::optional<float> scale) {
  require_rank(key, 4, 4);
  const double factor = scale ? *scale : 1 / std::sqrt(query->shape()[3].constant());
  return grouped_matmul(node, node.mul(query, node.number(query, factor)), key, "bhnk");
}

Value* weigh_values(Conversion& node, Value* weights, Value* value) {
  require_rank(value, 4, 4);
  return grouped_matmul(node, node.cast(weights, value->element()), value, "bhkn");
}

Value* cap_scores(Conversion& node, Value* scores) {
  const float cap = node.real("softcap", 0);
  if (cap == 0) return scores;
  Value* limit = node.number(scores, cap);
  return node.mul(node.unary(PointwiseKind::kTanh, node.div(scores, limit)), limit);
}

Value* hide_scores(Conversion& node, Value* scores, Value* is_hidden) {
  return node.select(is_hidden, node.number(scores, kMaskedScore), scores);
}

Value* rotate_heads(Conversion& node, Value* x, Value* cosine, Value* sine, bool interleaved) {
  require_rank(cosine, 3, 3);
  const Dim pairs = cosine->shape()[2];
  cosine = node.insert_axis(cosine, 1);
  sine = node.insert_axis(sine, 1);
  Value* first = node.slice(x, 3, 0, pairs, interleaved ? 2 : 1);
  Value* second = node.slice(x, 3, interleaved ? 1 : pairs, pairs, interleaved ? 2 : 1);
  const int side = interleaved ? 4 : 3;
  Value* both = node.concat(
      {node.insert_axis(node.sub(node.mul(first, cosine), node.mul(second, sine)), side),
       node.insert_axis(node.add(node.mul(first, sine), node.mul(second, cosine)), side)},
      side);
  Shape shape = x->shape();
  const Dim rest = std::exchange(shape[3], 2 * pairs) - 2 * pairs;
  Value* rotated = node.reshape(both, shape);
  return rest == 0 ? rotated : node.concat({rotated, node.slice(x, 3, 2 * pairs, rest)}, 3);
}

}  // namespace fuseline
