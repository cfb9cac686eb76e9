#include <algorithm>
#include <array>

#include "graph/host_tensor.h"
#include "ops/contract.h"
#include "ops/movement.h"
#include "ops/source.h"
#include "ops/weights.h"
#include "passes/match.h"
#include "passes/projection/stages.h"
#include "passes/simplify/simplify.h"

namespace fuseline {
namespace {

std::string permuted_letters(const std::string& letters, const std::vector<int>& permutation) {
  const std::vector<char> moved =
      permuted(std::vector(letters.begin(), letters.end()), permutation);
  return {moved.begin(), moved.end()};
}

// A weight matrix goes on the right, as [K, M].
Value* orient_weight(Value* root, Builder& builder, PassContext& /*context*/) {
  if (root->defined_by<Contract>() == nullptr) return nullptr;
  Contract op = *root->defined_by<Contract>();
  Value* lhs = root->source(0);
  Value* rhs = root->source(1);
  if (is_weight(lhs) && !is_weight(rhs)) {
    std::swap(op.lhs, op.rhs);
    return builder.emit(op, {rhs, lhs});
  }
  if (!is_weight(rhs) || rhs->rank() != 2 || op.summed() != op.rhs.substr(1)) {
    return nullptr;
  }
  std::swap(op.rhs[0], op.rhs[1]);
  return builder.emit(op, {lhs, builder.transpose(rhs, {1, 0})});
}

// A contraction of two computed values takes in the transposes around it. One with a weight keeps
// its form, which is what the projection fusion looks for.
const Contract* weightless_contraction(const Value* value) {
  const auto* op = value->defined_by<Contract>();
  return op != nullptr && !is_weight(value->source(1)) ? op : nullptr;
}

// The contraction `root` on what its operand at `side` is transposed from, or null if it is not.
Value* through_transpose(const Value* root, int side, Builder& builder) {
  Values operands = root->producer()->operands();
  const auto* transpose = operands[side]->defined_by<Transpose>();
  if (transpose == nullptr) return nullptr;
  Contract op = *root->defined_by<Contract>();
  std::string& letters = side == 0 ? op.lhs : op.rhs;
  letters = permuted_letters(letters, inverse_permutation(transpose->permutation));
  operands[side] = operands[side]->source();
  return builder.emit(op, operands);
}

Value* absorb_operand_transposes(Value* root, Builder& builder, PassContext& /*context*/) {
  if (weightless_contraction(root) == nullptr) return nullptr;
  Value* absorbed = through_transpose(root, 0, builder);
  return absorbed != nullptr ? absorbed : through_transpose(root, 1, builder);
}

Value* absorb_weight_transpose(Value* root, Builder& builder, PassContext& /*context*/) {
  return root->defined_by<Contract>() != nullptr ? through_transpose(root, 1, builder) : nullptr;
}

Value* absorb_result_transpose(Value* root, Builder& builder, PassContext& /*context*/) {
  const auto* transpose = root->defined_by<Transpose>();
  if (transpose == nullptr || !root->source()->has_one_use() ||
      weightless_contraction(root->source()) == nullptr) {
    return nullptr;
  }
  Contract op = *root->source()->defined_by<Contract>();
  op.result = permuted_letters(op.result, transpose->permutation);
  return builder.emit(op, root->source()->producer()->operands());
}

// A batched matmul of two values whose batch axes were flattened into one takes them as they were.
Value* restore_batch_axes(Value* root, Builder& builder, PassContext& /*context*/) {
  if (weightless_contraction(root) == nullptr) return nullptr;
  Contract op = *root->defined_by<Contract>();
  const auto batch_of = [](const Value* value) -> Shape {
    if (value->rank() != 3 || value->defined_by<Reshape>() == nullptr) return {};
    const Shape& before = value->source()->shape();
    if (before.size() < 4 ||
        !std::equal(before.end() - 2, before.end(), value->shape().begin() + 1))
      return {};
    return {before.begin(), before.end() - 2};
  };
  const Shape batch = batch_of(root->source(0));
  if (batch.empty() || batch != batch_of(root->source(1)) || op.batch() != op.lhs.substr(0, 1) ||
      op.rhs[0] != op.lhs[0] || op.result[0] != op.lhs[0]) {
    return nullptr;
  }
  std::string letters;
  for (char letter = 'a'; letters.size() < batch.size(); ++letter) {
    if ((op.lhs + op.rhs).find(letter) == std::string::npos) letters += letter;
  }
  for (std::string* axes : {&op.lhs, &op.rhs, &op.result}) axes->replace(0, 1, letters);
  Value* matmul = builder.emit(op, {root->source(0)->source(), root->source(1)->source()});
  return builder.reshape(matmul, root->shape());
}

// Whether `matmul` may have `channels` folded into its weight. A live weight is folded in every
// call, so only one that is packed then anyway, and only in a type that it cannot overflow.
bool takes_folded_weight(const Node& matmul, const Value* channels, const PassContext& context) {
  if (!is_projection(matmul.result())) return false;
  if (constant_of(matmul.operand(1)) != nullptr && constant_of(channels) != nullptr) return true;
  const ElementType type = matmul.operand(0)->element();
  return context.capabilities.packs_live_weights &&
         !projection_obstacle(matmul, context.capabilities) &&
         (type == ElementType::kBFloat16 ||
          (type == ElementType::kFloat32 && context.precision == Precision::kFast));
}

// Whether nothing but such matmuls reads `value`, as it is or through a Cast.
bool feeds_only_folds(const Value* value, const Value* channels, const PassContext& context) {
  return !value->is_output() && std::ranges::all_of(value->users(), [&](const Node* user) {
    return user->as<Cast>() != nullptr ? feeds_only_folds(user->result(), channels, context)
                                       : takes_folded_weight(*user, channels, context);
  });
}

bool overflowed(const Value* folded) {
  const Tensor* values = constant_of(folded);
  return values != nullptr &&
         !std::ranges::all_of(reals_of(*values), [](double x) { return std::isfinite(x); });
}

// A bias this large may be there to cancel most of the scaled values. Folded, it would cancel
// after the matmul, and magnify the rounding of its operands. A live one may become so.
bool may_cancel_values(const Value* bias) {
  constexpr double kLargest = 16;
  const Tensor* values = constant_of(bias);
  return values == nullptr ||
         std::ranges::any_of(reals_of(*values), [](double x) { return std::abs(x) > kLargest; });
}

// (normalize(x) * g + b) W -> normalize(x) (g W) + b W, where only projections need the sum. Under
// mixed precision the sum is float32, and is cast to the weight's type.
Value* fold_affine_into_weight(Value* root, Builder& builder, PassContext& context) {
  using namespace match;
  using enum PointwiseKind;
  const ElementType type = root->element();
  if (!is_projection(root) || type != root->source()->element()) return nullptr;
  Value* operand = root->source(0);
  if (operand->defined_by<Cast>() != nullptr && is_half(type) &&
      operand->source()->element() == ElementType::kFloat32) {
    operand = operand->source();
  }
  // Beside a larger matmul the scale costs nothing, and folding it would take seconds.
  constexpr std::int64_t kLargestWeight = 1 << 20;
  if (element_count(root->source(1)->shape()).constant() > kLargestWeight) return nullptr;
  Value* rest = nullptr;
  Value* channels = nullptr;
  const Pattern normalized =
      when([](const Value* x) { return x->defined_by<Normalize>() != nullptr; });
  const Pattern scaled = op(kMul, {normalized, when(is_channel_weight)});
  const Pattern applied = bind(channels, when(is_channel_weight));
  if (!matches(operand, either({op(kAdd, {bind(rest, either({normalized, scaled})), applied}),
                                op(kMul, {bind(rest, normalized), applied})})) ||
      rest->shape() != operand->shape() || !feeds_only_folds(operand, channels, context)) {
    return nullptr;
  }
  const bool is_bias = is_pointwise(operand, kAdd);
  if (is_bias && may_cancel_values(channels)) return nullptr;
  Value* weight = builder.cast(root->source(1), operand->element());
  const Dim& depth = weight->shape()[0];
  Value* row = builder.broadcast(builder.reshape(channels, {channels->shape().back()}), {depth});
  Value* folded = builder.cast(is_bias ? builder.project(row, weight)
                                       : builder.mul(weight, builder.reshape(row, {depth, 1})),
                               type);
  if (overflowed(folded) || !is_weight(folded)) {
    builder.graph().release_if_unused(folded->producer());
    return nullptr;
  }
  rest = builder.cast(rest, type);
  return is_bias ? builder.add(builder.project(rest, root->source(1)), folded)
                 : builder.project(rest, folded);
}

// Whether no call would copy much to take every `step`th column of `weight`.
bool is_cheap_to_slice(const Value* weight, std::int64_t step) {
  constexpr std::int64_t kFewElements = 1 << 18;
  return constant_of(weight) != nullptr ||
         (step == 1 && weight->defined_by<Transpose>() != nullptr) ||
         element_count(weight->shape()).constant() <= kFewElements;
}

// Whether slicing `value` along `axis` would reach the columns of a projection's weight.
bool reaches_weight(const Value* value, int axis, std::int64_t step, int depth = 0) {
  constexpr int kDeepest = 8;
  if (is_projection(value)) {
    return axis == value->rank() - 1 && is_cheap_to_slice(value->source(1), step);
  }
  if (value->producer() == nullptr || depth == kDeepest || value->shape()[axis] == 1) return false;
  if (const auto* transpose = value->defined_by<Transpose>()) {
    return reaches_weight(value->source(), transpose->permutation[axis], step, depth + 1);
  }
  return is_elementwise(*value->producer()) &&
         std::ranges::any_of(value->producer()->operands(), [&](const Value* operand) {
           return reaches_weight(operand, axis, step, depth + 1);
         });
}

// The Slice that defines `root`, if nothing needs its operand whole.
const Slice* splitting_slice(const Value* root) {
  const auto* slice = root->defined_by<Slice>();
  if (slice == nullptr || root->source()->is_output() || !is_static({slice->start, slice->size})) {
    return nullptr;
  }
  const bool only_slices = std::ranges::all_of(root->source()->users(), [&](const Node* user) {
    return user->as<Slice>() != nullptr && user->as<Slice>()->axis == slice->axis;
  });
  return only_slices ? slice : nullptr;
}

// Moves a slice of a packed projection one op nearer to the weight, and at last into it.
Value* push_slice_to_weight(Value* root, Builder& builder, PassContext& /*context*/) {
  const Slice* slice = splitting_slice(root);
  if (slice == nullptr || !reaches_weight(root->source(), slice->axis, slice->step)) return nullptr;
  const auto sliced = [&](Value* x, int axis) {
    return builder.slice(x, axis, slice->start, slice->size, slice->step);
  };
  const Node& node = *root->source()->producer();
  Values operands = node.operands();
  if (node.as<Contract>() != nullptr) {
    operands[1] = sliced(operands[1], 1);
  } else if (const auto* transpose = node.as<Transpose>()) {
    operands[0] = sliced(operands[0], transpose->permutation[slice->axis]);
  } else {
    for (Value*& operand : operands) {
      if (operand->shape()[slice->axis] != 1) operand = sliced(operand, slice->axis);
    }
  }
  return builder.emit(node.op(), operands);
}

// Channels reshaped to [C, 2] or [2, C] and indexed along the 2 are a slice of the channels.
Value* unpack_channels(Value* root, Builder& builder, PassContext& /*context*/) {
  const Slice* slice = splitting_slice(root);
  if (slice == nullptr || slice->size != 1 || root->source()->defined_by<Reshape>() == nullptr) {
    return nullptr;
  }
  const Shape& split = root->source()->shape();
  Value* packed = root->source()->source();
  for (const int axis : {slice->axis - 1, slice->axis}) {
    if (axis < 0 || axis + 1 >= std::ssize(split) || !is_static({split[axis], split[axis + 1]})) {
      continue;
    }
    Shape merged = split;
    merged[axis] = split[axis] * split[axis + 1];
    merged.erase(merged.begin() + axis + 1);
    const Dim& inner = split[axis + 1];
    const std::int64_t step = axis == slice->axis ? 1 : inner.constant();
    if (merged != packed->shape() || !reaches_weight(packed, axis, step)) continue;
    return builder.reshape(axis == slice->axis
                               ? builder.slice(packed, axis, slice->start * inner, inner)
                               : builder.slice(packed, axis, slice->start, split[axis], step),
                           root->shape());
  }
  return nullptr;
}

}  // namespace

std::span<const Rule> matmul_rules() {
  static constexpr std::array<Rule, 7> kRules = {orient_weight,           absorb_operand_transposes,
                                                 absorb_result_transpose, restore_batch_axes,
                                                 fold_affine_into_weight, push_slice_to_weight,
                                                 unpack_channels};
  return kRules;
}

void read_weights_in_place(Graph& graph, PassContext& context) {
  apply_rules(std::array<Rule, 1>{absorb_weight_transpose}, graph, context);
}

}  // namespace fuseline
