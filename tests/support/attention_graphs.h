// Attention in the forms that models write it, as unfused IR.
#pragma once

#include <cstdint>

#include "graph/graph.h"
#include "tools/conformance/inputs.h"

namespace fuseline {

struct AttentionForm {
  enum class Scale : std::uint8_t { kOnScores, kOnQueries, kOnKeys };
  enum class Bias : std::uint8_t { kNone, kAlongKeys, kAlongQueries, kHeadsLast };
  // For each row and key. Added, it is -1e9; selected, minus infinity; filled, -3.
  enum class Mask : std::uint8_t { kNone, kAdded, kSelected, kFilled };
  // The last query sees every key. kAddedLowest needs as many keys as queries.
  enum class Causal : std::uint8_t { kNone, kSelected, kAddedLowest };

  ElementType type = ElementType::kFloat32;
  std::int64_t width = 32;
  std::int64_t value_width = width;
  std::int64_t heads = 2;
  std::int64_t group = 1;  // Heads of queries for each head of keys and values.
  Scale scale = Scale::kOnScores;
  Bias bias = Bias::kNone;  // All rows share it.
  Mask mask = Mask::kNone;
  Causal causal = Causal::kNone;
  bool has_gate = false;
  bool caps_scores = false;  // By a tanh.
  bool zeroes_blind_queries = false;
  double spread = 1;  // Roughly the deviation of the products, and of the bias.
};

// Of q [batch, rows, n, heads * group * width] over k and v [batch, rows, m, heads * their width],
// with float32 scores.
Graph attention_graph(const AttentionForm& form);

inline InputSpec attention_sizes(std::int64_t batch, std::int64_t rows, std::int64_t queries,
                                 std::int64_t keys) {
  return {.sizes = {{"batch", batch}, {"rows", rows}, {"n", queries}, {"m", keys}}};
}

}  // namespace fuseline
