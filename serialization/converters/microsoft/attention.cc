// Attention, its quantized form and MultiHeadAttention, which share their masks.
#include <array>

#include "serialization/converters/attention_parts.h"
#include "serialization/converters/lowerings.h"
#include "serialization/converters/microsoft/microsoft.h"

namespace fuseline {
namespace {

using Projections = std::array<Value*, 3>;  // The queries, the keys and the values.

// A vector holds each sequence's end, and perhaps then each one's start.
Value* padding_of_bounds(Conversion& node, Value* bounds, const Shape& scores) {
  const Dim& batch = scores[0];
  const Dim count = bounds->shape()[0];
  if (count == 3 * batch + 2) unsupported("a mask of 3 * batch + 2 offsets is not supported");
  const bool has_starts = count == 2 * batch;
  if (!has_starts) require_equal(count, batch, "the sizes of the mask and of the batch");
  const auto bound = [&](const Dim& first) {
    return node.along(node.cast(node.slice(bounds, 0, first, batch), ElementType::kInt64), 0, 4);
  };
  Value* key = node.iota(scores[3], 3, 4);
  Value* is_after = node.pointwise(PointwiseKind::kLessOrEqual, {bound(0), key});
  if (!has_starts) return is_after;
  return node.pointwise(PointwiseKind::kOr, {is_after, node.less(key, bound(batch))});
}

Value* padding_of_mask(Conversion& node, Value* mask, const Shape& scores) {
  require_rank(mask, 1);
  if (mask->rank() == 1) return padding_of_bounds(node, mask, scores);
  if (mask->rank() > 3) unsupported("a mask of ", mask->rank(), " axes is not supported");
  while (mask->rank() < 4) mask = node.insert_axis(mask, 1);
  return node.pointwise(PointwiseKind::kLessOrEqual, {mask, node.number(mask, 0)});
}

// Padding is not hidden, but has a penalty added, which must stay finite in the scores' type.
Value* penalize_padding(Conversion& node, Value* scores, Value* mask) {
  constexpr double kLowestFloat16 = -65504;
  constexpr double kLowestBFloat16 = -0x1.FEp127;
  double penalty = node.real("mask_filter_value", -10000);
  if (is_half(scores->element())) {
    penalty = std::max(
        penalty, scores->element() == ElementType::kFloat16 ? kLowestFloat16 : kLowestBFloat16);
  }
  return node.add(scores, node.select(padding_of_mask(node, mask, scores->shape()),
                                      node.number(scores, penalty), node.number(scores, 0)));
}

// The last keys are those of the queries' own tokens. The mask and the bias may be null.
Value* attend_to_heads(Conversion& node, const Projections& heads, Value* mask, Value* bias) {
  const auto [query, key, value] = heads;
  Value* scores = attention_scores(node, query, key, stated_attention_scale(node));
  if (bias != nullptr) scores = node.add(scores, bias);
  if (mask != nullptr) scores = penalize_padding(node, scores, mask);
  if (node.flag("unidirectional")) {
    const Dim queries = query->shape()[2];
    const Dim keys = key->shape()[2];
    Value* own = node.add(node.iota(queries, 2, 4), node.size(keys - queries));
    scores = hide_scores(node, scores, node.less(own, node.iota(keys, 3, 4)));
  }
  return join_heads(node, weigh_values(node, lower_softmax(node, scores, 3, false), value));
}

// Cuts the last axis of `all` into parts of these sizes.
Projections cut_projections(Conversion& node, Value* all, const Shape& sizes) {
  require_equal(std::ssize(sizes), 3, "the count of qkv_hidden_sizes and that of the projections");
  require_equal(sizes[0] + sizes[1] + sizes[2], all->shape().back(),
                "the widths of the queries, keys and values together");
  const int last = all->rank() - 1;
  return {node.slice(all, last, 0, sizes[0]), node.slice(all, last, sizes[0], sizes[1]),
          node.slice(all, last, sizes[0] + sizes[1], sizes[2])};
}

// `past` is null, or the earlier keys and values stacked. The second result is its successor.
Values attend_to_self(Conversion& node, Value* projected, Value* mask, Value* past, Value* bias) {
  refuse_flag(node, "do_rotary");
  refuse_flag(node, "past_present_share_buffer");
  require_rank(projected, 3, 3);
  const Extents stated = node.find<Extents>("qkv_hidden_sizes").value_or(Extents());
  Projections heads = cut_projections(
      node, projected,
      stated.empty() ? Shape(3, floor_div(projected->shape()[2], 3)) : shape_of(stated));
  for (Value*& part : heads) part = split_heads(node, part, head_count(node, "num_heads"));
  if (past != nullptr) {
    require_rank(past, 5, 5);
    for (const int i : {1, 2}) {
      heads[i] = node.concat({node.remove_axis(node.slice(past, 0, i - 1, 1), 0), heads[i]}, 2);
    }
  }
  Value* y = attend_to_heads(node, heads, mask, bias);
  if (!node.wants_output(1)) return {y};
  return {y, node.concat({node.insert_axis(heads[1], 0), node.insert_axis(heads[2], 0)}, 0)};
}

Values convert_self_attention(Conversion& node) {
  refuse_input(node, 6, "past_sequence_length");
  return attend_to_self(node, add_optional(node, node.project(node.input(0), node.input(1)), 2),
                        node.optional_input(3), node.optional_input(4), node.optional_input(5));
}

Values convert_quantized_attention(Conversion& node) {
  Value* projected =
      lower_scaled_integer_matmul(node, {node.input(0), node.input(3), node.optional_input(6)},
                                  {node.input(1), node.input(4), node.optional_input(7)});
  return attend_to_self(node, add_optional(node, projected, 2), node.optional_input(5),
                        node.optional_input(8), nullptr);
}

// From [batch, tokens, heads, parts, width].
Value* packed_part(Conversion& node, Value* packed, int part, int parts) {
  require_rank(packed, 5, 5);
  const Shape& shape = packed->shape();
  require_equal(shape[3], parts, "the count of packed parts and that which it must be");
  return node.reshape(node.slice(packed, 3, part, 1), {shape[0], shape[1], shape[2] * shape[4]});
}

Projections given_projections(Conversion& node) {
  Value* query = node.input(0);
  Value* key = node.optional_input(1);
  if (key == nullptr) {
    return {packed_part(node, query, 0, 3), packed_part(node, query, 1, 3),
            packed_part(node, query, 2, 3)};
  }
  if (key->rank() != 5) return {query, key, node.input(2)};
  return {query, packed_part(node, key, 0, 2), packed_part(node, key, 1, 2)};
}

// Keys and values that come as heads have had their bias added.
Values convert_multi_head_attention(Conversion& node) {
  refuse_input(node, 8, "past_sequence_length");
  refuse_input(node, 9, "cache_indirection");
  const std::int64_t count = head_count(node, "num_heads");
  Projections heads = given_projections(node);
  require_rank(heads[0], 3, 3);
  Shape widths;
  for (const Value* part : heads) {
    require_rank(part, 3, 4);
    widths.push_back(part->shape().back() * (part->rank() == 4 ? count : 1));
  }
  Value* bias = node.optional_input(3);
  if (bias != nullptr) require_rank(bias, 1, 1);
  const Projections biases = bias != nullptr ? cut_projections(node, bias, widths) : Projections();
  for (std::size_t i = 0; i < heads.size(); ++i) {
    if (heads[i]->rank() == 4) continue;
    heads[i] = split_heads(node, bias != nullptr ? node.add(heads[i], biases[i]) : heads[i], count);
  }
  // With more keys than queries, ONNX Runtime's kernels disagree on which come first.
  if (node.flag("unidirectional")) {
    require_equal(heads[0]->shape()[2], heads[1]->shape()[2],
                  "the counts of queries and of new keys, under unidirectional,");
  }
  if (node.optional_input(6) != nullptr || node.optional_input(7) != nullptr) {
    for (const int i : {1, 2}) heads[i] = node.concat({node.input(5 + i), heads[i]}, 2);
  }
  return {attend_to_heads(node, heads, node.optional_input(4), node.optional_input(5)), heads[1],
          heads[2]};
}

}  // namespace

OpFamily microsoft_attention_ops() {
  constexpr const char* kLimit =
      "no rotation or shared buffer; no mask of 4 axes or of 3 * batch + 2 offsets";
  return {
      {"Attention", convert_self_attention, 7,
       "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes "
       "rotary_embedding_dim scale unidirectional",
       kLimit},
      {"MultiHeadAttention", convert_multi_head_attention, 10,
       "mask_filter_value num_heads scale unidirectional",
       "no shared buffer, qk output or mask of 3 * batch + 2 offsets; if unidirectional, as many "
       "new keys as queries"},
      {"QAttention", convert_quantized_attention, 9,
       "do_rotary mask_filter_value num_heads past_present_share_buffer scale unidirectional",
       kLimit},
  };
}

}  // namespace fuseline
