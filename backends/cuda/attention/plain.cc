#include "backends/cuda/attention/plain.h"

#include <algorithm>
#include <limits>

#include "backends/cuda/attention/streaming.h"

namespace fuseline::cuda {
namespace {

// In multiply-adds. Below the first, the streaming kernel is as fast. cuDNN takes about 80 ms to
// plan each new size, so lengths that may be any of thousands need the second.
constexpr double kLeastCudnnAttentionWork = 0x1p29;
constexpr double kLeastWorkAtAnyLength = 0x1p34;
constexpr std::int64_t kRoundLength = 64;

// An axis of the batch, with the strides of the queries, the keys, the values and the result.
struct HeadsAxis {
  std::int64_t extent = 1;
  std::array<std::int64_t, 4> strides = {};

  [[nodiscard]] bool shares_keys() const { return strides[1] == 0 && strides[2] == 0; }
  // Whether the two are one axis of that tensor.
  [[nodiscard]] bool continues(const HeadsAxis& inner, int tensor) const {
    return strides.at(tensor) == inner.extent * inner.strides.at(tensor);
  }
};

// The only axes that cuDNN has: a batch, heads of keys, and the heads of queries that share each.
struct CudnnHeads {
  HeadsAxis batch;
  HeadsAxis heads;
  std::int64_t group = 1;
};

std::optional<CudnnHeads> as_cudnn_heads(std::vector<HeadsAxis> axes) {
  std::erase_if(axes, [](const HeadsAxis& axis) { return axis.extent == 1; });
  const auto take = [&] {
    const HeadsAxis axis = axes.back();
    axes.pop_back();
    return axis;
  };
  CudnnHeads found;
  if (!axes.empty() && axes.back().shares_keys()) {
    const HeadsAxis group = take();
    if (!axes.empty() && axes.back().continues(group, 0) && axes.back().continues(group, 3)) {
      found.heads = take();
    }
    found.group = group.extent;
    found.heads.strides.front() = group.strides.front();
    found.heads.strides.back() = group.strides.back();
  } else if (!axes.empty()) {
    found.heads = take();
  }
  if (!axes.empty()) found.batch = take();
  while (!axes.empty()) {
    const HeadsAxis outer = take();
    for (int tensor = 0; tensor < 4; ++tensor) {
      if (!outer.continues(found.batch, tensor)) return std::nullopt;
    }
    found.batch.extent *= outer.extent;
  }
  return found;
}

// cuDNN wants a positive stride even along an axis of size 1, and may index in 32 bits.
bool fit_for_cudnn(Heads& tensor) {
  constexpr std::int64_t kMostBlocksAlongAxis = 65535;
  std::int64_t bytes = 0;
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    if (tensor.shape[axis] == 1) tensor.strides[axis] = tensor.shape[2] * tensor.strides[2];
    if (tensor.strides[axis] <= 0) return false;
    bytes = std::max(bytes, 2 * tensor.shape[axis] * tensor.strides[axis]);
  }
  return bytes <= std::numeric_limits<int>::max() &&
         std::max(tensor.shape[0], tensor.shape[1]) <= kMostBlocksAlongAxis;
}

class PlainAttention final : public Lowering {
 public:
  PlainAttention(const AttentionBody& body, const PassOptions& options)
      : body_(body), operands_(body), streaming_(body, options) {}

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    return streaming_.kernels();
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    const std::optional<LibraryAttention> call = library_call(sizes);
    return call ? call->workspace_bytes : streaming_.scratch_bytes(sizes);
  }

  void plan(const NodePlanner& planner) const override {
    std::optional<LibraryAttention> call = library_call(planner.sizes);
    if (!call) {
      streaming_.plan(planner);
      return;
    }
    call->query.data = operands_.query.start(planner);
    call->key.data = operands_.key.start(planner);
    call->value.data = operands_.value.start(planner);
    call->result.data = planner.result(0);
    call->workspace = planner.scratch();
    call->substitute = streaming_.whole_launch(planner);
    planner.add(*std::move(call));
  }

 private:
  [[nodiscard]] bool gains_from_cudnn(const Sizes& sizes) const {
    const std::int64_t queries = body_.queries.evaluate(sizes);
    const std::int64_t keys = body_.keys.evaluate(sizes);
    const double work = static_cast<double>(element_count(evaluate(body_.batch, sizes))) * queries *
                        keys * (body_.key_width + body_.value_width);
    const auto recurs = [&](const Dim& length) {
      return length.is_constant() || length.evaluate(sizes) % kRoundLength == 0;
    };
    return std::min(queries, keys) >= kRoundLength &&
           work >= (recurs(body_.queries) && recurs(body_.keys) ? kLeastCudnnAttentionWork
                                                                : kLeastWorkAtAnyLength);
  }

  // Without its locations.
  [[nodiscard]] std::optional<LibraryAttention> library_call(const Sizes& sizes) const {
    if (!gains_from_cudnn(sizes) || body_.causal_offset.value_or(0).evaluate(sizes) != 0) {
      return std::nullopt;
    }
    const std::array operands = {&operands_.query, &operands_.key, &operands_.value,
                                 &operands_.result};
    std::vector<HeadsAxis> axes(body_.batch.size());
    for (std::size_t axis = 0; axis < axes.size(); ++axis) {
      axes[axis].extent = body_.batch[axis].evaluate(sizes);
      std::ranges::transform(operands, axes[axis].strides.begin(), [&](const auto* operand) {
        return operand->batch_strides[axis].evaluate(sizes);
      });
    }
    const std::optional<CudnnHeads> found = as_cudnn_heads(std::move(axes));
    if (!found) return std::nullopt;

    LibraryAttention call = {.type = body_.value->element(),
                             .scale = static_cast<float>(body_.scale),
                             .is_causal = body_.causal_offset.has_value(),
                             .workspace_bytes = 64 << 10};
    const std::array tensors = {&call.query, &call.key, &call.value, &call.result};
    for (int i = 0; i < 4; ++i) {
      const AttentionOperand& operand = *operands.at(i);
      const bool has_keys = i == 1 || i == 2;
      Heads& tensor = *tensors.at(i);
      tensor.shape = {found->batch.extent, found->heads.extent * (has_keys ? 1 : found->group),
                      (has_keys ? body_.keys : body_.queries).evaluate(sizes),
                      operand.value->shape().back().constant()};
      tensor.strides = {found->batch.strides.at(i), found->heads.strides.at(i),
                        (operand.query_stride + operand.key_stride).evaluate(sizes), 1};
      if (!fit_for_cudnn(tensor)) return std::nullopt;
    }
    return call;
  }

  AttentionBody body_;
  AttentionOperands operands_;
  StreamingAttention streaming_;
};

}  // namespace

std::unique_ptr<Lowering> lower_plain_attention(const AttentionBody& body,
                                                const PassOptions& options) {
  constexpr std::int64_t kWidestWithoutGain = 32;  // cuDNN pads a head to 64.
  // It looks for the greatest score before it scales them.
  const bool is_plain = body.scores == body.products && body.scale > 0 && body.gate == nullptr &&
                        body.blind != BlindQueries::kAnyNan;
  const bool suits_cudnn = options.target.has_warpgroup_mma && is_half(body.value->element()) &&
                           body.key_width == body.value_width &&
                           body.key_width > kWidestWithoutGain &&
                           AttentionOperands(body).rows_are_aligned;
  return is_plain && suits_cudnn ? std::make_unique<PlainAttention>(body, options) : nullptr;
}

}  // namespace fuseline::cuda
