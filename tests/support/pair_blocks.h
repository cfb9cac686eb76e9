// The blocks of a protein model's pair stack, in the forms that real models write them, as IR.
#pragma once

#include <cstdint>
#include <optional>

#include "ops/builder.h"

namespace fuseline {

struct TriangleForm {
  enum class Projections : std::uint8_t { kSeparate, kHalves, kInterleaved };

  ElementType type = ElementType::kFloat32;
  std::int64_t width = 32;
  std::int64_t hidden = 32;
  std::optional<ElementType> mask = ElementType::kFloat32;
  Projections projections = Projections::kSeparate;
  bool incoming = false;
  bool by_matmul = false;  // Transposes round a batched product, rather than an einsum.
  bool biases = false;
  // The gate follows the last projection, and a residual follows that. The leaderboard has neither.
  bool gate_last = false;
  double weight_scale = 1;  // Of the two value projections.
};

// Adds blocks with seeded random weights to a graph whose inputs are x [batch, n, n, width] and,
// if the form has one, mask [batch, n, n].
class PairBlocks {
 public:
  explicit PairBlocks(const TriangleForm& form);
  // The same weights, widened to `type`, on x [batch, lines, n, width] and its mask.
  PairBlocks(const TriangleForm& form, ElementType type, const Dim& lines,
             const Dim& batch = Dim::symbol("batch"));

  Value* triangle(Value* x) { return triangle(x, x); }
  // An outgoing block's results where some lines cross. `pairs` is x at those crossings.
  Value* triangle(Value* lines, Value* pairs);
  // Triangle attention with heads of 32 channels, round the ending node if the form is `incoming`.
  Value* attention(Value* x);
  // x + (gate(z W1) * (z W2)) W3, or without W2 for kRelu.
  Value* transition(Value* x, PointwiseKind gate, std::int64_t hidden);

  Value* layer_norm(Value* x) { return layer_norms({x}).front(); }
  Value* linear(Value* x, std::int64_t width, double scale = 1);

  [[nodiscard]] Value* x() const { return graph_.inputs().front(); }
  Builder& builder() { return builder_; }
  // Makes `y` an output, and gives up the graph.
  Graph finish(Value* y);

 private:
  Value* random(Extents shape, double scale);
  Values layer_norms(Values xs);  // With one scale and bias.
  Value* gated_projection(Value* z, std::int64_t width);
  Value* contract(Value* a, Value* b);

  TriangleForm form_;
  Graph graph_;
  Builder builder_{graph_};
  std::uint64_t seed_ = 0;
};

Graph triangle_graph(const TriangleForm& form);
Graph triangle_attention_graph(const TriangleForm& form);
Graph transition_graph(const TriangleForm& form, PointwiseKind gate);

}  // namespace fuseline
