// GroupQueryAttention, whose cache holds sequences of different lengths, and RotaryEmbedding.
#include "ops/indexing.h"
#include "serialization/converters/attention_parts.h"
#include "serialization/converters/lowerings.h"
#include "serialization/converters/microsoft/microsoft.h"

namespace fuseline {
namespace {

using enum PointwiseKind;

struct GroupQueryInput {
  enum : std::uint8_t {
    kQuery,
    kKey,
    kValue,
    kPastKey,
    kPastValue,
    kLastPositions,
    kTotalLength,
    kCosines,
    kSines,
    kPositions,
    kBias,
    kSinks,
    kCount
  };
};

// `positions` are [batch or 1, tokens]. The input `cosines` is followed by that of the sines.
Value* rotate_at(Conversion& node, Value* x, Value* positions, int cosines, bool interleaved) {
  return rotate_heads(node, x, lower_take(node, node.input(cosines), positions, 0),
                      lower_take(node, node.input(cosines + 1), positions, 0), interleaved);
}

// One position stands for the run that starts with it.
Value* run_from(Conversion& node, Value* first, const Dim& tokens) {
  return node.add(node.reshape(first, {1, 1}), node.iota(tokens, 1, 2));
}

Values convert_rotation_by_cache(Conversion& node) {
  refuse_flag(node, "is_packed_batching");
  if (node.real("scale", 1) != 1) unsupported("attribute 'scale' is supported only as 1");
  Value* x = node.input(0);
  require_rank(x, 3, 4);
  require_rank(node.input(2), 2, 2);
  const Dim pairs = node.input(2)->shape()[1];
  const std::int64_t rotated = node.integer("rotary_embedding_dim", 0);
  if (rotated != 0 && 2 * pairs.constant() != rotated) {
    unsupported("caches that are not half as wide as rotary_embedding_dim are not supported");
  }
  if (x->rank() == 3) {
    x = split_heads(
        node, x,
        rotated != 0 ? head_count(node, "num_heads") : floor_div(x->shape()[2], 2 * pairs));
  }
  if (rotated == 0) require_equal(x->shape()[3], 2 * pairs, "a head's width and twice the cache's");
  Value* positions = node.cast(node.input(1), ElementType::kInt64);
  if (positions->rank() < 2) positions = run_from(node, positions, x->shape()[2]);
  Value* y = rotate_at(node, x, positions, 2, node.flag("interleaved"));
  return {node.input(0)->rank() == 3 ? join_heads(node, y) : y};
}

// The queries, the keys and the values, as heads.
Values grouped_heads(Conversion& node) {
  const std::int64_t heads = head_count(node, "num_heads");
  const std::int64_t groups = head_count(node, "kv_num_heads");
  if (heads % groups != 0) invalid("num_heads must be a multiple of kv_num_heads");
  Value* query = node.input(GroupQueryInput::kQuery);
  Value* key = node.optional_input(GroupQueryInput::kKey);
  if (key != nullptr) {
    return {split_heads(node, query, heads), split_heads(node, key, groups),
            split_heads(node, node.input(GroupQueryInput::kValue), groups)};
  }
  require_rank(query, 3, 3);
  const Dim all = Dim(groups) * 2 + heads;
  const Dim width = floor_div(query->shape()[2], all);
  require_equal(all * width, query->shape()[2], "the width of the packed heads and of the input");
  const auto part = [&](const Dim& first, std::int64_t count) {
    return split_heads(node, node.slice(query, 2, first * width, count * width), count);
  };
  return {part(0, heads), part(heads, groups), part(all - groups, groups)};
}

// Where the new tokens lie in their sequences.
struct CachePlaces {
  Value* lengths;  // [batch, 1, 1, 1], with the new tokens but not their padding.
  Value* kept;     // [batch, 1, 1, 1]: the tokens that come from the past.
  Value* places;   // [batch or 1, 1, tokens, 1]
  Dim total;       // Of the longest sequence.
  // If the sizes prove that nothing comes from the past, a token's place is its position. The
  // mask is then one that a fusion knows to be causal.
  bool is_first_prompt;
};

// Only a first prompt may be padded, at its end.
CachePlaces cache_places(Conversion& node, const Dim& tokens) {
  const auto integers = [&](int input) {
    return node.cast(node.input(input), ElementType::kInt64);
  };
  Value* lengths =
      node.add(node.along(integers(GroupQueryInput::kLastPositions), 0, 4), node.size(1));
  Value* kept = node.unary(kRelu, node.sub(lengths, node.size(tokens)));
  Value* positions = node.iota(tokens, 2, 4);
  const Dim total = node.known_size(node.input(GroupQueryInput::kTotalLength));
  const bool is_first_prompt = total == tokens;
  return {lengths, kept, is_first_prompt ? positions : node.add(kept, positions), total,
          is_first_prompt};
}

// Of the positions that are given for a first prompt, only the first counts.
Value* rotary_positions(Conversion& node, const CachePlaces& cache) {
  const Shape shape = {cache.places->shape()[0], cache.places->shape()[2]};
  Value* given = node.optional_input(GroupQueryInput::kPositions);
  if (given == nullptr) return node.reshape(cache.places, shape);
  require_rank(given, 2, 2);
  Value* run = run_from(node, node.slice(node.slice(given, 0, 0, 1), 1, 0, 1), shape[1]);
  return node.select(node.equal(node.size(cache.total), node.size(shape[1])), run, given);
}

// The past may be a buffer with room to spare, which holds anything. That is cleared.
Value* extended_cache(Conversion& node, const CachePlaces& cache, Value* past, Value* recent) {
  if (cache.is_first_prompt && past == nullptr) return recent;
  Value* zero = node.number(recent, 0);
  Shape shape = recent->shape();
  shape[2] = cache.total;
  Value* earlier = node.broadcast(zero, shape);
  if (past != nullptr) {
    require_rank(past, 4, 4);
    const Dim& held = past->shape()[2];
    earlier = lower_constant_pad(node, past, 2, 0, max(cache.total - held, 0), zero);
    earlier =
        node.select(node.less(node.iota(earlier->shape()[2], 2, 4), cache.kept), earlier, zero);
  }
  return node.emit(Scatter{2}, {earlier, cache.places, recent});
}

Value* mask_by_place(Conversion& node, Value* scores, const CachePlaces& cache) {
  Value* key = node.iota(scores->shape()[3], 3, 4);
  scores = hide_scores(node, scores, node.pointwise(kLessOrEqual, {cache.lengths, key}));
  const bool is_causal = node.flag("causal", true);
  if (const std::int64_t window = node.integer("local_window_size", -1); window != -1) {
    if (window < 1 || !is_causal) invalid("local_window_size ", window, " is not possible");
    Value* last = node.pointwise(kMin, {cache.places, node.sub(cache.lengths, node.size(1))});
    scores = hide_scores(node, scores,
                         node.pointwise(kLessOrEqual, {key, node.sub(last, node.size(window))}));
  }
  return is_causal ? hide_scores(node, scores, node.less(cache.places, key)) : scores;
}

// A sink is one more score, whose weight goes to no value.
Value* softmax_with_sinks(Conversion& node, Value* scores) {
  Value* sinks = node.optional_input(GroupQueryInput::kSinks);
  if (sinks == nullptr && node.integer("smooth_softmax", 0) != 1) {
    return lower_softmax(node, scores, 3, false);
  }
  sinks = sinks != nullptr ? node.along(sinks, 1, 4) : node.number(scores, 0);
  Value* all = lower_constant_pad(node, scores, 3, 0, 1, sinks);
  return node.slice(lower_softmax(node, all, 3, false), 3, 0, scores->shape()[3]);
}

Values convert_group_query_attention(Conversion& node) {
  refuse_flag(node, "qk_output");
  for (int input = GroupQueryInput::kCount; input < std::ssize(node.inputs()); ++input) {
    refuse_input(node, input, absl::StrCat(input, ", which follows head_sink,").c_str());
  }
  const Values heads = grouped_heads(node);
  Value* query = heads[0];
  Value* key = heads[1];
  const CachePlaces cache = cache_places(node, query->shape()[2]);
  if (node.flag("do_rotary")) {
    Value* positions = rotary_positions(node, cache);
    const bool interleaved = node.flag("rotary_interleaved");
    query = rotate_at(node, query, positions, GroupQueryInput::kCosines, interleaved);
    key = rotate_at(node, key, positions, GroupQueryInput::kCosines, interleaved);
  }
  key = extended_cache(node, cache, node.optional_input(GroupQueryInput::kPastKey), key);
  Value* value =
      extended_cache(node, cache, node.optional_input(GroupQueryInput::kPastValue), heads[2]);

  Value* scores =
      cap_scores(node, attention_scores(node, query, key, stated_attention_scale(node)));
  if (Value* bias = node.optional_input(GroupQueryInput::kBias)) {
    require_rank(bias, 4, 4);
    const Dim missing = scores->shape()[3] - bias->shape()[3];
    node.graph().assume_nonnegative(missing);
    node.graph().assume_nonnegative(bias->shape()[3] - cache.total);
    scores = node.add(scores, lower_constant_pad(node, bias, 3, 0, missing, node.number(bias, 0)));
  }
  Value* weights = softmax_with_sinks(node, mask_by_place(node, scores, cache));
  return {join_heads(node, weigh_values(node, weights, value)), key, value};
}

}  // namespace

OpFamily microsoft_group_query_ops() {
  return {
      {"GroupQueryAttention", convert_group_query_attention, kAnyCount,
       "causal do_rotary kv_num_heads local_window_size num_heads qk_output rotary_interleaved "
       "scale smooth_softmax softcap",
       "no qk output, and no input after head_sink"},
      {"RotaryEmbedding", convert_rotation_by_cache, 4,
       "interleaved is_packed_batching num_heads rotary_embedding_dim scale",
       "no packed batches; scale 1"},
  };
}

}  // namespace fuseline
