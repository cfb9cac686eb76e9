// What the attention ops of both domains are made of. Heads are [batch, heads, tokens, width].
#pragma once

#include <limits>

#include "serialization/import/conversion.h"

namespace fuseline {

constexpr double kMaskedScore = -std::numeric_limits<double>::infinity();

// The attribute, which must be there and positive.
std::int64_t head_count(const Conversion& node, const char* attribute);

// From [batch, tokens, heads * width], and back.
Value* split_heads(Conversion& node, Value* x, const Dim& heads);
Value* join_heads(Conversion& node, Value* x);

// These two are [batch, heads, queries, keys] and [batch, heads, queries, width]. A group of the
// queries' heads shares each head of the keys and the values. An unset scale is 1 / sqrt(width).
Value* attention_scores(Conversion& node, Value* query, Value* key, std::optional<float> scale);
Value* weigh_values(Conversion& node, Value* weights, Value* value);

// Under the attribute "softcap".
Value* cap_scores(Conversion& node, Value* scores);
Value* hide_scores(Conversion& node, Value* scores, Value* is_hidden);

// Rotates pairs from the start of each head: neighbours if interleaved, and otherwise one from each
// half. The tables are [batch, tokens, pairs].
Value* rotate_heads(Conversion& node, Value* x, Value* cosine, Value* sine, bool interleaved);

}  // namespace fuseline
