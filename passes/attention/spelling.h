// Finds an attention in a simplified graph, however the model spells it.
#pragma once

#include <optional>
#include <vector>

#include "passes/attention/body.h"
#include "passes/attention/named_axes.h"
#include "passes/pass.h"

namespace fuseline {

// A value, seen along the attention's axes. With operands, it is an elementwise op that the fusion
// computes from them. Without, it is the scaled products if `is_score`, and else read from memory.
struct AttentionTerm {
  Value* value = nullptr;
  AxisLabels labels;
  std::vector<AttentionTerm> operands;
  bool is_score = false;     // Whether it depends on the products.
  bool is_expanded = false;  // Whether it is larger than all that it is computed from.
};

struct AttentionSpelling {
  NamedAxes axes;
  AxisRun batch;
  AxisRun queries;
  AxisRun keys;
  AxisRun key_width;
  AxisRun value_width;

  AttentionTerm query;
  AttentionTerm key;
  AttentionTerm value;
  std::optional<AttentionTerm> gate;
  Value* later_gate = nullptr;  // One that is left outside the fusion, laid out as the result.
  double scale = 1;             // Wherever it stood: on the queries, the keys or their products.
  AttentionTerm scores;
  BlindQueries blind = BlindQueries::kNone;
  AttentionTerm result;  // The value that the fusion replaces.

  [[nodiscard]] bool varies_by_key(const AttentionTerm& term) const {
    return axes.has(term.labels, keys);
  }
  [[nodiscard]] bool is_dense(const AttentionTerm& term) const {
    return varies_by_key(term) && axes.has(term.labels, queries);
  }
};

// The attention whose first matmul is `products`, if there is one. A near miss leaves a remark.
std::optional<AttentionSpelling> find_attention(const Node& products, PassContext& context);

}  // namespace fuseline
