#include "backends/cuda/window/cudnn_convolution.h"

#include <algorithm>
#include <limits>

#include "backends/cuda/plan/program.h"
#include "backends/cuda/simple/simple_kernel.h"
#include "backends/cuda/window/kernels.h"
#include "passes/windows/body.h"

namespace fuseline::cuda {
namespace {

// In multiply-adds. Below it, the plain kernel finishes within the latency of a call of cuDNN.
constexpr double kLeastCudnnWork = 1 << 23;
constexpr std::int64_t kLargestCudnnTensor = std::numeric_limits<std::int32_t>::max();

// cuDNN pads both ends alike, and insists on the size that follows from that.
bool cudnn_pads_suffice(const LibraryConvolution& c) {
  const Extents& windowed = c.op.transposed ? c.result_shape : c.input_shape;
  const Extents& counts = c.op.transposed ? c.input_shape : c.result_shape;
  for (std::size_t axis = 0; axis < c.op.windows.size(); ++axis) {
    Window even = c.op.windows[axis];
    even.pad_after = even.pad_before;
    if (even.count(windowed[2 + axis]) != counts[2 + axis]) return false;
  }
  return true;
}

// Otherwise the input is copied into a padded one, and cuDNN pads nothing.
void pad_beforehand(LibraryConvolution& c) {
  for (std::size_t axis = 0; axis < c.op.windows.size(); ++axis) {
    Window& window = c.op.windows[axis];
    c.input_shape[2 + axis] += window.pad_before + window.pad_after;
    window.pad_before = window.pad_after = 0;
  }
}

// Sizes that cuDNN does not take as they are run the fusion's body, transposes and all.
class CudnnChannelsLastLowering final : public Lowering {
 public:
  CudnnChannelsLastLowering(const Fusion& fusion, const LoweringContext& context)
      : body_(*fusion.body), precision_(context.options.precision) {
    const bool is_fixed = is_static(body_.input->shape()) && is_static(body_.weights->shape());
    if (!is_fixed || !call({})) as_body_ = lower_as(fusion.body, context);
  }

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    return as_body_ != nullptr ? as_body_->kernels() : Lowering::kernels();
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    const std::optional<LibraryConvolution> c = call(sizes);
    return c ? c->workspace_bytes : as_body_->scratch_bytes(sizes);
  }

  void plan(const NodePlanner& planner) const override {
    std::optional<LibraryConvolution> c = call(planner.sizes);
    if (!c) {
      as_body_->plan(planner);
      return;
    }
    c->channels_last = true;
    c->input = planner.operand(body_.input->index());
    c->weights = planner.operand(body_.weights->index());
    c->result = planner.result(0);
    c->workspace = planner.scratch();
    planner.add(with_two_spatial_axes(*std::move(c)));
  }

 private:
  [[nodiscard]] std::optional<LibraryConvolution> call(const Sizes& sizes) const {
    std::optional<LibraryConvolution> c = cudnn_convolution(*body_.anchor, sizes, precision_);
    return c && c->input_shape == extents_of(body_.anchor->operand(0), sizes) ? c : std::nullopt;
  }

  WindowBody body_;
  Precision precision_;
  std::unique_ptr<Lowering> as_body_;
};

}  // namespace

std::optional<LibraryConvolution> cudnn_convolution(const Node& node, const Sizes& sizes,
                                                    Precision precision) {
  const ElementType type = node.result()->element();
  LibraryConvolution c = {.op = *node.as<Convolution>(),
                          .type = type,
                          .input_shape = extents_of(node.operand(0), sizes),
                          .weight_shape = extents_of(node.operand(1), sizes),
                          .result_shape = extents_of(node.result(), sizes),
                          .tf32 = precision == Precision::kFast && type == ElementType::kFloat32};
  const double work =
      static_cast<double>(element_count(c.op.transposed ? c.input_shape : c.result_shape)) *
      element_count(std::span<const std::int64_t>(c.weight_shape).subspan(1));
  if (!may_use_cudnn(node) || work < kLeastCudnnWork || element_count(c.input_shape) == 0) {
    return std::nullopt;
  }
  if (!cudnn_pads_suffice(c)) {
    if (c.op.transposed) return std::nullopt;
    pad_beforehand(c);
  }
  if (std::max(element_count(c.input_shape), element_count(c.result_shape)) > kLargestCudnnTensor) {
    return std::nullopt;
  }
  // The tensor-core kernels work on copies with the channels innermost, and padded.
  constexpr std::int64_t kSpare = 4 << 20;
  const std::int64_t elements =
      element_count(c.input_shape) + element_count(c.weight_shape) + element_count(c.result_shape);
  c.workspace_bytes = round_up(2 * elements * size_of(type) + kSpare, 256);
  return c;
}

LibraryConvolution with_two_spatial_axes(LibraryConvolution c) {
  if (c.op.windows.size() > 1) return c;
  c.op.windows.insert(c.op.windows.begin(), Window());
  for (Extents* shape : {&c.input_shape, &c.weight_shape, &c.result_shape}) {
    shape->insert(shape->begin() + 2, 1);
  }
  return c;
}

std::unique_ptr<Lowering> lower_cudnn_channels_last(const Node& fusion,
                                                    const LoweringContext& context) {
  return std::make_unique<CudnnChannelsLastLowering>(*fusion.as<Fusion>(), context);
}

}  // namespace fuseline::cuda
