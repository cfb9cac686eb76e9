#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "ops/fused/scaled.h"
#include "ops/weights.h"
#include "passes/outline.h"
#include "passes/passes.h"

namespace fuseline {
namespace {

// The left operand of matmuls, in float16, with one scale for each row.
struct ScaledRows {
  Value* values;
  Value* exponents;
  int least = kTopExponent;
  double gain = 1;
};

ScaledRows scale_rows(Builder& builder, Value* operand) {
  ScaledRows rows = {};
  // A LayerNorm's rows are within the root of their width, and far under 1 only where epsilon
  // rules. With this gain, nearly every row needs no scale, and a kernel then skips the work.
  if (operand->defined_by<Normalize>() != nullptr && operand->shape().back().constant() < 1 << 10) {
    rows = {.least = 8, .gain = 1 << 10};
    operand = builder.mul(operand, builder.scalar(ElementType::kFloat32, rows.gain));
  } else if (operand->defined_by<Unscale>() != nullptr &&
             operand->source()->defined_by<ScaleToHalf>() != nullptr) {
    // Hidden values, which a chain has made it needless to store. Their scale is chosen before the
    // row is complete, and so leaves room above.
    rows.least = 8;
    operand = operand->source()->source();
  }
  rows.exponents = builder.emit(PeakExponents{operand->shape().back().constant()}, {operand});
  rows.values = builder.emit(ScaleToHalf{rows.least}, {operand, rows.exponents});
  return rows;
}

// The weight takes a scale for each column.
Value* scaled_matmul(Builder& builder, const Node& matmul, const ScaledRows& rows) {
  Value* weight = matmul.operand(1);
  Value* scales = float16_scales(builder, peaks_along(builder, weight, 0));
  Contract op = *matmul.as<Contract>();
  op.result_type = ElementType::kFloat32;
  Value* sums = builder.emit(
      op, {rows.values, builder.cast(builder.mul(weight, scales), ElementType::kFloat16)});
  Value* inverses = builder.div(builder.scalar(ElementType::kFloat32, 1 / rows.gain), scales);
  return builder.cast(
      builder.mul(builder.emit(Unscale{rows.least}, {sums, rows.exponents}), inverses),
      matmul.result()->element());
}

bool is_wide_matmul(const Node* node) {
  return is_row_matmul(*node) && !is_weight(node->result()) &&
         node->operand(0)->element() == ElementType::kFloat32;
}

Graph with_narrow_operands(const Graph& original) {
  Graph body = original.clone();
  std::vector<const Node*> matmuls;
  std::ranges::copy_if(body.nodes(), std::back_inserter(matmuls), is_wide_matmul);
  absl::flat_hash_map<const Value*, ScaledRows> operands;
  for (const Node* matmul : matmuls) {
    Builder builder(body, matmul->name());
    const auto [rows, is_new] = operands.try_emplace(matmul->operand(0));
    if (is_new) rows->second = scale_rows(builder, matmul->operand(0));
    body.replace_uses(matmul->result(), scaled_matmul(builder, *matmul, rows->second));
  }
  body.tidy();
  return body;
}

}  // namespace

void narrow_operands(Graph& graph, PassContext& context) {
  const std::vector<FusionKind>& kinds = context.capabilities.half_operand_fusions;
  for (const Node* node : std::vector(graph.nodes())) {
    const auto* fusion = node->as<Fusion>();
    if (fusion != nullptr && std::ranges::count(kinds, fusion->kind) > 0 &&
        std::ranges::any_of(fusion->body->nodes(), is_wide_matmul)) {
      replace_body(graph, *node, with_narrow_operands(*fusion->body));
    }
  }
}

}  // namespace fuseline
