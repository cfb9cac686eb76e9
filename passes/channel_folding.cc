#include <algorithm>

#include "graph/host_tensor.h"
#include "ops/contract.h"
#include "ops/shared_copy.h"
#include "ops/source.h"
#include "ops/weights.h"
#include "ops/window.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace fuseline {
namespace {

// A bias, BatchNorm's three ops, and the casts around them, with room to spare.
constexpr int kLongestChannelChain = 8;

// Ops with weights as their other operands, from a matmul down to the root.
struct ChannelChain {
  const Node* matmul;
  std::vector<const Node*> steps;

  [[nodiscard]] int axis() const {
    return matmul->as<Convolution>() != nullptr ? 1 : matmul->result()->rank() - 1;
  }
};

// The operand that a step of a chain passes on, or null if `node` is no such step.
Value* chain_operand(const Node& node, int least_bytes) {
  const Value* result = node.result();
  if (!is_real(result->element()) || size_of(result->element()) < least_bytes) return nullptr;
  if (node.as<Cast>() != nullptr) return node.operand(0);
  const bool commutes =
      is_pointwise(result, PointwiseKind::kAdd) || is_pointwise(result, PointwiseKind::kMul);
  if (!commutes && !is_pointwise(result, PointwiseKind::kSub)) return nullptr;
  if (is_weight(node.operand(1))) return node.operand(0);
  return commutes && is_weight(node.operand(0)) ? node.operand(1) : nullptr;
}

// Null for a Cast.
Value* step_weight(const Node& step) {
  if (step.operands().size() == 1) return nullptr;
  return step.operand(is_weight(step.operand(1)) ? 1 : 0);
}

const Tensor* step_constant(const Node& step) {
  return step_weight(step) != nullptr ? constant_of(step_weight(step)) : nullptr;
}

std::optional<ChannelChain> match_channel_chain(const Value* root) {
  ChannelChain chain = {root->producer()};
  while (const Value* operand = chain_operand(*chain.matmul, size_of(root->element()))) {
    chain.steps.insert(chain.steps.begin(), chain.matmul);
    chain.matmul = operand->producer();
    if (chain.matmul == nullptr || !operand->has_one_use() ||
        chain.steps.size() > kLongestChannelChain) {
      return std::nullopt;
    }
  }
  const Node& matmul = *chain.matmul;
  if ((matmul.as<Convolution>() == nullptr && !is_row_matmul(matmul)) ||
      matmul.result()->type() != root->type()) {
    return std::nullopt;
  }
  const bool is_per_channel = std::ranges::all_of(chain.steps, [&](const Node* step) {
    const Value* weight = step_weight(*step);
    return weight == nullptr || element_count(weight->shape()) == weight->shape()[chain.axis()];
  });
  return is_per_channel ? std::optional(chain) : std::nullopt;
}

// scale * y + shift.
struct ChannelMap {
  std::vector<double> scale;
  std::vector<double> shift;
  std::vector<double> early_shift;  // The part of `shift` that was added before a scale.
};

ChannelMap compose_steps(const ChannelChain& chain, std::int64_t channels) {
  ChannelMap map = {std::vector(channels, 1.0), std::vector(channels, 0.0),
                    std::vector(channels, 0.0)};
  for (const Node* step : chain.steps) {
    const Tensor* constant = step_constant(*step);
    for (std::int64_t c = 0; constant != nullptr && c < channels; ++c) {
      const double value = real_at(*constant, c % constant->size());
      if (is_pointwise(step->result(), PointwiseKind::kMul)) {
        map.scale[c] *= value;
        map.shift[c] *= value;
        map.early_shift[c] = map.shift[c];
      } else {
        map.shift[c] += is_pointwise(step->result(), PointwiseKind::kSub) ? -value : value;
      }
    }
  }
  return map;
}

// The channel of the result that an element of the weights feeds.
std::int64_t channel_of_weight(const Convolution* convolution, const Tensor& weights,
                               std::int64_t count, std::int64_t index) {
  const Extents& shape = weights.shape();
  if (convolution == nullptr) return index % shape[1];
  const std::int64_t per_row = count / shape[0];
  if (!convolution->transposed) return index / per_row;
  return index / (count / convolution->groups) * shape[1] + index % per_row / (per_row / shape[1]);
}

// Unset if the type cannot hold them, to within its precision of the largest in each channel.
std::optional<Tensor> scaled_weights(const Node& matmul, const std::vector<double>& scale) {
  const Tensor& weights = *constant_of(matmul.operand(1));
  if (std::ranges::all_of(scale, [](double factor) { return factor == 1; })) return weights;
  const Tensor scaled = host_tensor(weights.type(), weights.shape());
  const auto* convolution = matmul.as<Convolution>();
  std::vector<double> largest(scale.size());
  for (std::int64_t i = 0, count = weights.size(); i < count; ++i) {
    const std::int64_t channel = channel_of_weight(convolution, weights, count, i);
    const double value = real_at(weights, i) * scale[channel];
    set_real(scaled, i, value);
    if (!std::isfinite(real_at(scaled, i))) return std::nullopt;
    largest[channel] = std::max(largest[channel], std::abs(value));
  }
  const double least_normal = weights.type() == ElementType::kFloat16 ? 0x1p-14 : 0x1p-126;
  const bool underflows =
      std::ranges::any_of(largest, [&](double x) { return x > 0 && x < least_normal; });
  return underflows ? std::nullopt : std::optional(shared_copy(scaled));
}

// Whether the model takes a mean off that dwarfs the matmul's spread, and scales what is left.
// Folded, each scaled weight would be rounded first, and the mean would magnify those errors.
bool cancels_large_mean(const Node& matmul, const ChannelMap& map) {
  constexpr double kMostMagnification = 128;
  const Tensor& weights = *constant_of(matmul.operand(1));
  const auto magnitude = [](double x) { return std::abs(x); };
  const double mean = magnitude(std::ranges::max(map.early_shift, {}, magnitude));
  if (mean == 0) return false;
  const auto* convolution = matmul.as<Convolution>();
  std::vector<double> variances(map.scale.size());  // For operands of variance 1.
  for (std::int64_t i = 0, count = weights.size(); i < count; ++i) {
    const std::int64_t channel = channel_of_weight(convolution, weights, count, i);
    const double value = real_at(weights, i) * map.scale[channel];
    variances[channel] += value * value;
  }
  return mean > kMostMagnification * std::sqrt(std::ranges::max(variances));
}

// One multiply-add in float32, which a convolution's epilogue takes. Null if it is no more already.
Value* as_scale_and_shift(const ChannelChain& chain, Builder& builder) {
  const auto computes = [](const Node* step) { return step_weight(*step) != nullptr; };
  if (std::ranges::count_if(chain.steps, computes) <= 2) return nullptr;
  Value* scale = builder.scalar(ElementType::kFloat32, 1);
  Value* shift = builder.scalar(ElementType::kFloat32, 0);
  for (const Node* step : chain.steps) {
    if (!computes(step)) continue;
    const PointwiseKind kind = step->as<Pointwise>()->kind;
    Value* weight = builder.cast(step_weight(*step), ElementType::kFloat32);
    if (kind == PointwiseKind::kMul) scale = builder.mul(scale, weight);
    shift = builder.pointwise(kind, {shift, weight});
  }
  Value* sums = chain.matmul->result();
  return builder.cast(
      builder.add(builder.mul(builder.cast(sums, ElementType::kFloat32), scale), shift),
      sums->element());
}

bool is_constant_chain(const ChannelChain& chain) {
  return constant_of(chain.matmul->operand(1)) != nullptr &&
         std::ranges::all_of(chain.steps, [](const Node* step) {
           return step_weight(*step) == nullptr || step_constant(*step) != nullptr;
         });
}

Value* fold_channel_chain(Value* root, Builder& builder, PassContext& context) {
  const std::optional<ChannelChain> chain = match_channel_chain(root);
  if (!chain) return nullptr;
  // Rounding 16-bit filters again adds an error to every layer, which in a deep network outgrows
  // that of all the activations.
  if (chain->matmul->as<Convolution>() != nullptr && is_half(root->element())) {
    return as_scale_and_shift(*chain, builder);
  }
  if (!is_constant_chain(*chain) || chain->steps.empty() ||
      (chain->steps.size() == 1 && is_pointwise(root, PointwiseKind::kAdd))) {
    return nullptr;
  }
  Extents shape(root->rank(), 1);
  shape[chain->axis()] = root->shape()[chain->axis()].constant();
  if (shape[chain->axis()] == 0) return nullptr;
  const ChannelMap map = compose_steps(*chain, shape[chain->axis()]);
  if (cancels_large_mean(*chain->matmul, map)) {
    context.remark(*root->producer(), "not folded: a large mean must cancel before the scale");
    return nullptr;
  }
  const Tensor shift = tensor_of_reals(root->element(), shape, map.shift);
  const std::optional<Tensor> weights = scaled_weights(*chain->matmul, map.scale);
  if (!weights ||
      !std::ranges::all_of(reals_of(shift), [](double x) { return std::isfinite(x); })) {
    context.remark(*root->producer(), "not folded: the scaled weights do not fit their type");
    return nullptr;
  }
  Value* matmul =
      Builder(builder.graph(), chain->matmul->name())
          .emit(chain->matmul->op(), {chain->matmul->operand(0), builder.constant(*weights)});
  const bool shifts = std::ranges::any_of(map.shift, [](double x) { return x != 0; });
  return shifts ? builder.add(matmul, builder.constant(shift)) : matmul;
}

}  // namespace

void fold_channel_scales(Graph& graph, PassContext& context) {
  constexpr std::array<Rule, 1> kRules = {fold_channel_chain};
  apply_rules(kRules, graph, context);
}

}  // namespace fuseline
