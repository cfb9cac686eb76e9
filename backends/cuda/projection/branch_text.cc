// Writes a prologue of a projection kernel: from its inputs to the left operand of matmuls.
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/projection/tile_text.h"
#include "graph/host_tensor.h"
#include "ops/fused/scaled.h"
#include "ops/pointwise.h"
#include "ops/reduction.h"
#include "ops/source.h"

namespace fuseline::cuda {
namespace {

// Whether `value` is `base` times a constant.
bool is_scaled(const Value* value, const Value* base) {
  return is_pointwise(value, PointwiseKind::kMul) && value->source(0) == base &&
         scalar_of(value->source(1)).has_value();
}

int first_parked_line(const TileText& tile, std::size_t index) {
  std::int64_t lines = 0;
  for (std::size_t b = 0; b < index; ++b) {
    lines += round_up(tile.flow.branches[b].width - tile.config.kept[b], kLineElements);
  }
  return static_cast<int>(lines);
}

// Writes `slabs` for a branch's operand, and sets the factors that undo its scales.
void write_scaled_rows(TileText& tile, std::size_t index, Value* root, int least) {
  const int slabs = tile.flow.branches[index].slabs();
  if (root->defined_by<Normalize>() != nullptr && least < kTopExponent) {
    tile.line(1, "unscale$0 = scale_normalized<$1>($2);", index, least, tile.name(root));
    tile.write_slabs(1, "slabs", root);
    return;
  }
  std::string wide = tile.name(root);
  if (is_tile_arithmetic(root)) {
    tile.write_slabs(1, "computed", root);
    wide = "wide";
    tile.line(1,
              tile.config.holds_row[index]
                  ? "const auto wide = hold_if_roomy<$0>(Computed{computed});"
                  : "const auto wide = Computed{computed};",
              slabs);
  }
  tile.line(1, "const int2 exponents = row_exponents<$0>($1);", slabs, wide);
  tile.line(1, "unscale$0 = RowFactors::of<$1>(exponents, -1);", index, least);
  tile.line(1, "const RowFactors up = RowFactors::of<$0>(exponents, 1);", least);
  tile.line(1, "const auto slabs = [&](int s) { return scale_slab($0, s, up); };", wide);
}

}  // namespace

void write_branch(TileText& tile, std::size_t index) {
  const auto& [operand, normalize] = tile.flow.parts.branches[index];
  const Traffic& traffic = tile.flow.branches[index];
  const bool holds = tile.config.holds_row[index];
  const auto* scaling = operand->defined_by<ScaleToHalf>();
  tile.write_per_row_values(computed_value(operand));
  if (scaling != nullptr) tile.line(0, "HeldFactors unscale$0;", index);
  const Value* residual = tile.flow.residual;
  if (residual != nullptr) tile.line(0, "Accumulator<$0> sums;", traffic.slabs());
  tile.line(0, "const auto operand$0 = [&] {", index);
  tile.write_sources(traffic, "0", holds ? traffic.slabs() : 0);
  if (residual != nullptr) tile.line(1, "sums.start($0);", tile.name(residual));
  Value* root = before_rounding(computed_value(operand));
  if (normalize != nullptr) {
    const Normalize& op = *normalize->as<Normalize>();
    const double epsilon = op.epsilon;
    // A last factor joins each row's scale, which saves an instruction for every element.
    std::string factor = "1";
    if (is_scaled(root, normalize->result())) {
      factor = tile.parameter(root->source(1));
      root = normalize->result();
    }
    tile.write_slabs(1, "raw", normalize->operand(0));
    tile.line(1,
              holds ? "const auto row = hold_if_roomy<$0>(Computed{raw});"
                    : "const auto row = Computed{raw};",
              traffic.slabs());
    tile.line(1, "auto $0 = normalize<$1, $2>(row, $3, $4);", tile.name(normalize->result()),
              traffic.slabs(), op.centered,
              literal(tensor_of_reals(ElementType::kFloat32, {}, {&epsilon, 1})), factor);
  }
  if (scaling != nullptr) {
    write_scaled_rows(tile, index, root, scaling->least);
  } else {
    tile.write_slabs(1, "slabs", root);
  }
  tile.line(1, "return consumer.operand<$0, $1, $2, $3>($4, slabs);",
            storage_type_name(operand->element()), traffic.slabs(),
            tile.config.kept[index] / kSlabChannels, holds, first_parked_line(tile, index));
  tile.line(0, "}();");
}

}  // namespace fuseline::cuda
