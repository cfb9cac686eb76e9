// The blocks that join a protein model's alignment to its pairs, as IR. The alignment is an input
// [batch, m, n, width].
#pragma once

#include <cstdint>

#include "graph/graph.h"
#include "tools/conformance/inputs.h"

namespace fuseline {

struct OuterProductForm {
  ElementType type = ElementType::kBFloat16;
  std::int64_t lhs_width = 32;
  std::int64_t rhs_width = 32;
  std::int64_t channels = 128;
  bool is_transposed = false;  // The sequences come after the positions.
  bool is_mixed = false;       // The count, the division and a residual are float32.
};

// The mean over the sequences that a mask [batch, m, n] lets through.
Graph outer_product_mean_graph(const OuterProductForm& form);

struct AveragingForm {
  ElementType type = ElementType::kBFloat16;
  std::int64_t width = 64;
  std::int64_t heads = 8;
  std::int64_t head_width = 32;
  bool has_output_projection = true;
  Dim batch = Dim::symbol("batch");
};

// Gated averages of the alignment, under weights from pairs [batch, n, n, 32].
Graph pair_weighted_averaging_graph(const AveragingForm& form);

inline InputSpec alignment_of(std::int64_t batch, std::int64_t sequences, std::int64_t n) {
  return {.sizes = {{"batch", batch}, {"m", sequences}, {"n", n}}};
}

}  // namespace fuseline
