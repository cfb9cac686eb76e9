#include <array>

#include "ops/fourier.h"
#include "ops/movement.h"
#include "ops/source.h"
#include "ops/weights.h"
#include "passes/match.h"
#include "passes/simplify/simplify.h"

namespace fuseline {
namespace {

Value* fold_constants(Value* root, Builder& builder, PassContext& /*context*/) {
  const Node& node = *root->producer();
  return is_foldable(node.op(), node.operands()) ? builder.emit(node.op(), node.operands())
                                                 : nullptr;
}

Value* drop_identity_arithmetic(Value* root, Builder& builder, PassContext& /*context*/) {
  using namespace match;
  using enum PointwiseKind;
  if (root->defined_by<Cast>() != nullptr) {
    Value* x = root->source();
    // Float32 holds a 16-bit real exactly, so a cast to it changes nothing for a second cast.
    if (x->defined_by<Cast>() != nullptr && x->element() == ElementType::kFloat32 &&
        is_half(x->source()->element())) {
      return builder.cast(x->source(), root->element());
    }
    return x->type() == root->type() ? x : nullptr;
  }
  if (!is_pointwise(root, kMul) && !is_pointwise(root, kDiv)) return nullptr;
  Value* x = nullptr;
  matches(root, either({op(kMul, {bind(x), number(1)}), op(kDiv, {bind(x), number(1)})}));
  return x;
}

Value* power_by_products(Value* root, Builder& builder, PassContext& /*context*/) {
  if (!is_pointwise(root, PointwiseKind::kPow)) return nullptr;
  const std::optional<double> exponent = scalar_of(root->source(1));
  if (exponent != 2 && exponent != 3) return nullptr;
  Value* square = builder.mul(root->source(), root->source());
  return exponent == 2 ? square : builder.mul(square, root->source());
}

// 1 + tanh(x) -> 2 sigmoid(2 x), which does not cancel and takes fewer instructions.
Value* sigmoid_for_shifted_tanh(Value* root, Builder& builder, PassContext& /*context*/) {
  using namespace match;
  using enum PointwiseKind;
  Value* tanh = nullptr;
  if (!is_pointwise(root, kAdd) ||
      !matches(root, op(kAdd, {bind(tanh, op(kTanh, {anything()})), number(1)})) ||
      !tanh->has_one_use()) {
    return nullptr;
  }
  Value* two = builder.scalar(root->element(), 2);
  return builder.mul(builder.pointwise(kSigmoid, {builder.mul(tanh->source(), two)}), two);
}

// (p + b1) + b2 -> p + (b1 + b2), for the biases of a projection.
Value* merge_biases(Value* root, Builder& builder, PassContext& /*context*/) {
  using namespace match;
  using enum PointwiseKind;
  if (!is_pointwise(root, kAdd)) return nullptr;
  Value* product = nullptr;
  Value* first = nullptr;
  Value* second = nullptr;
  const Pattern biased =
      op(kAdd, {bind(product, when(is_projection)), bind(first, when(is_channel_weight))});
  if (!matches(root, op(kAdd, {biased, bind(second, when(is_channel_weight))}))) return nullptr;
  return builder.add(product, builder.add(first, second));
}

// Elementwise ops broadcast by themselves, so an explicit Broadcast moves after them or vanishes.
Value* defer_broadcast(Value* root, Builder& builder, PassContext& /*context*/) {
  const Node& node = *root->producer();
  if (!is_elementwise(node)) return nullptr;
  Values operands = node.operands();
  for (Value*& operand : operands) {
    if (operand->defined_by<Broadcast>() != nullptr) operand = operand->source();
  }
  if (operands == node.operands()) return nullptr;
  return builder.broadcast(builder.emit(node.op(), operands), root->shape());
}

// Without a kernel, a Fourier transform is a matmul, and should fuse as one.
Value* fourier_as_matmul(Value* root, Builder& builder, PassContext& context) {
  const Node& node = *root->producer();
  if (node.as<Fourier>() == nullptr || context.capabilities.has_kernel(node)) return nullptr;
  return node.op().expand(builder, node.operands())[0];
}

}  // namespace

std::span<const Rule> arithmetic_rules() {
  static constexpr std::array<Rule, 7> kRules = {
      fold_constants, drop_identity_arithmetic, power_by_products, sigmoid_for_shifted_tanh,
      merge_biases,   defer_broadcast,          fourier_as_matmul};
  return kRules;
}

}  // namespace fuseline
