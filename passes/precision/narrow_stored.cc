#include <algorithm>

#include "graph/host_tensor.h"
#include "ops/fused/planes.h"
#include "ops/fused/scaled.h"
#include "ops/movement.h"
#include "ops/range.h"
#include "ops/weights.h"
#include "passes/passes.h"
#include "passes/projection/stages.h"
#include "passes/simplify/simplify.h"

namespace fuseline {
namespace {

Value* as_float32(Builder& builder, Value* value) {
  const bool was_wide =
      value->defined_by<Cast>() != nullptr && value->source()->element() == ElementType::kFloat32;
  return was_wide ? value->source() : builder.cast(value, ElementType::kFloat32);
}

Value* float32_scalar(Builder& builder, double value) {
  return builder.scalar(ElementType::kFloat32, value);
}

// The open values that reach `value`, an operand of matmuls, through pointwise ops alone.
void find_stored_values(Value* value, const Stages& stages, Values& stored, int depth = 0) {
  constexpr int kDeepest = 8;
  const bool feeds_matmuls = std::ranges::all_of(value->users(), [&](const Node* user) {
    return is_row_matmul(*user) && stages.is_open(user->result());
  });
  if (value->is_output() || value->element() != ElementType::kFloat32 ||
      !(value->has_one_use() || feeds_matmuls) || depth == kDeepest) {
    return;
  }
  if (stages.is_open(value)) {
    if (std::ranges::count(stored, value) == 0) stored.push_back(value);
  } else if (value->defined_by<Pointwise>() != nullptr) {
    for (Value* operand : value->producer()->operands()) {
      if (operand->shape() == value->shape())
        find_stored_values(operand, stages, stored, depth + 1);
    }
  }
}

// A logit needs only an absolute precision, which float16 gives it at any size that matters. So a
// gate is stored as the matmul under it, without exponents, and its reader adds the bias. The scale
// lets the matmul overflow only where it outweighs that bias.
bool store_as_logit(Graph& graph, const Value* gate) {
  if (!is_pointwise(gate, PointwiseKind::kSigmoid) || !gate->source()->has_one_use()) return false;
  Value* logit = gate->source();
  const bool has_bias =
      is_pointwise(logit, PointwiseKind::kAdd) && is_channel_weight(logit->source(1));
  Value* matmul = has_bias ? logit->source(0) : logit;
  if (!is_projection(matmul) || !matmul->has_one_use()) return false;

  Builder builder(graph, gate->producer()->name());
  const auto rounded = [&](Value* value) {
    return builder.cast(builder.cast(value, ElementType::kFloat16), ElementType::kFloat32);
  };
  Node* user = matmul->users().front();
  if (!has_bias) {
    graph.set_operand(user, 0, rounded(matmul));
    return true;
  }
  Value* unit = builder.mul(builder.pointwise(PointwiseKind::kAbs, {logit->source(1)}),
                            float32_scalar(builder, 0x1p-13));
  unit = builder.pointwise(PointwiseKind::kMax, {unit, float32_scalar(builder, 1)});
  unit = builder.pointwise(PointwiseKind::kMin, {unit, float32_scalar(builder, 0x1p115)});
  Value* scale = builder.div(float32_scalar(builder, 1), unit);
  graph.set_operand(user, 0, builder.mul(rounded(builder.mul(matmul, scale)), unit));
  return true;
}

void store_scaled(Graph& graph, Value* value) {
  const Users users = value->users();
  Builder builder(graph, value->producer()->name());
  Value* exponents = builder.emit(PeakExponents{kScaledBlock}, {value});
  Value* restored =
      builder.emit(Unscale{}, {builder.emit(ScaleToHalf{}, {value, exponents}), exponents});
  for (Node* user : users) {
    const auto position = std::ranges::find(user->operands(), value) - user->operands().begin();
    graph.set_operand(user, static_cast<int>(position), restored);
  }
}

// One group of channels of a pairwise contraction. Its true value is `sums * channels * units`.
struct ScaledSums {
  Value* sums;
  Value* channels;
  Value* units;
};

ScaledSums contract_scaled(Builder& builder, const Node& contraction) {
  const ScaledContract op = {*contraction.as<Contract>()};
  Values operands;
  Values magnitudes;
  for (const Value* planes : contraction.operands()) {
    Value* wide = as_float32(builder, planes->source());
    Value* magnitude = builder.pointwise(
        PointwiseKind::kMax, {typical_magnitudes(builder, wide), float32_scalar(builder, 0x1p-60)});
    magnitude =
        builder.pointwise(PointwiseKind::kMin, {magnitude, float32_scalar(builder, 0x1p60)});
    // A block's peak, which is what counts, is a few times that.
    magnitudes.push_back(builder.mul(magnitude, float32_scalar(builder, 1.5)));
    Value* scales = builder.div(float32_scalar(builder, 1 << ScaledContract::kTypicalExponent),
                                magnitudes.back());
    Value* scaled = builder.mul(wide, scales);
    Value* exponents = builder.emit(PeakExponents{kScaledBlock}, {scaled});
    Value* narrow = builder.emit(ScaleToHalf{ScaledContract::kLeastExponent}, {scaled, exponents});
    operands.insert(operands.end(), {builder.emit(ToPlanes{}, {narrow}), exponents});
  }
  const Values results = builder.emit_all(op, operands);
  Value* length =
      builder.with_rank(builder.size(operands[1]->shape()[op.summed_axis(0)]), operands[1]->rank());
  Value* ordinary = builder.mul(builder.cast(length, ElementType::kFloat32),
                                float32_scalar(builder, ScaledContract::kUnitPerTerm));
  Value* is_odd = builder.pointwise(
      PointwiseKind::kOr, {results[ScaledContract::kOddLhs], results[ScaledContract::kOddRhs]});
  Value* channels = builder.mul(magnitudes[0], magnitudes[1]);
  channels = builder.reshape(channels, {element_count(channels->shape())});
  return {results[ScaledContract::kSums], builder.broadcast(channels, {operands[0]->shape()[0]}),
          builder.pointwise(PointwiseKind::kSelect,
                            {is_odd, results[ScaledContract::kUnits], ordinary})};
}

// The units of each channel, for neighbouring groups that start at channel `first`. Other channels
// get zero.
Value* units_of(Builder& builder, std::span<const ScaledSums> groups, std::int64_t first,
                std::int64_t channels) {
  const std::int64_t width = groups.front().sums->shape()[0].constant();
  if (width == channels) return groups.front().units;
  if (const auto half = std::ssize(groups) / 2; half > 0) {
    Value* lower = units_of(builder, groups.first(half), first, channels);
    return builder.add(lower,
                       units_of(builder, groups.subspan(half), first + half * width, channels));
  }
  std::vector<double> is_own(channels);
  std::fill_n(is_own.begin() + first, width, 1);
  return builder.mul(builder.constant(tensor_of_reals(ElementType::kFloat32, {channels}, is_own)),
                     groups.front().units);
}

// Whether `node` ends what `contract_in_planes` made.
bool ends_pairwise(const Node& node) {
  return node.as<FromPlanes>() != nullptr && (node.operand(0)->defined_by<Contract>() != nullptr ||
                                              node.operand(0)->defined_by<Concat>() != nullptr);
}

void narrow_pairwise(Graph& graph, const Node& from_planes) {
  Builder builder(graph, from_planes.name());
  Value* planes = from_planes.operand(0);
  std::vector<ScaledSums> groups;
  Values sums;
  Values channels;
  for (const Value* part :
       planes->defined_by<Concat>() != nullptr ? planes->producer()->operands() : Values{planes}) {
    sums.push_back(groups.emplace_back(contract_scaled(builder, *part->producer())).sums);
    channels.push_back(groups.back().channels);
  }
  Value* old = from_planes.result();
  Value* stored = builder.emit(from_planes.op(), {builder.concat(sums, 0)});
  Value* wide =
      builder.mul(builder.cast(stored, ElementType::kFloat32), builder.concat(channels, 0));
  wide = builder.mul(wide, units_of(builder, groups, 0, old->shape().back().constant()));

  // A LayerNorm reads the wide value, so that even a float16 model cannot overflow there.
  for (const Node* user : old->element() == ElementType::kFloat16 ? old->users() : Users()) {
    if (user->as<Normalize>() == nullptr && user->as<Cast>() == nullptr) continue;
    Value* read = user->as<Cast>() != nullptr ? wide : builder.emit(user->op(), {wide});
    graph.replace_uses(user->result(), builder.cast(read, user->result()->element()));
  }
  graph.replace_uses(old, builder.cast(wide, old->element()));
}

}  // namespace

void narrow_stored_values(Graph& graph, PassContext& context) {
  const Stages stages(graph, context);
  Values stored;
  std::vector<const Node*> pairwise;
  for (const Node* node : graph.nodes()) {
    if (is_row_matmul(*node) && stages.is_open(node->result())) {
      find_stored_values(node->operand(0), stages, stored);
    } else if (ends_pairwise(*node) && node->result()->element() != ElementType::kBFloat16) {
      pairwise.push_back(node);
    }
  }
  for (Value* value : stored) {
    const bool is_operand = std::ranges::any_of(value->users(), &Node::as<Contract>);
    if (is_operand || !store_as_logit(graph, value)) store_scaled(graph, value);
  }
  for (const Node* node : pairwise) narrow_pairwise(graph, *node);
}

}  // namespace fuseline
