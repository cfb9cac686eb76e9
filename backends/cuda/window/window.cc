#include <algorithm>
#include <limits>

#include "backends/cuda/codegen/epilogue.h"
#include "backends/cuda/dispatch.h"
#include "backends/cuda/simple/simple_kernel.h"
#include "backends/cuda/window/cudnn_convolution.h"
#include "backends/cuda/window/window_text.h"

namespace fuseline::cuda {
namespace {

std::shared_ptr<const Kernel> pool_kernel(const Node& node, const Pool& op) {
  return configured_kernel("pool",
                           declare_windows(node, op.windows) +
                               declare_flag("kMaximum", op.kind == PoolKind::kMax) +
                               declare_flag("kCountsPadding", op.kind == PoolKind::kPaddedMean));
}

// Padding is the padded mean of windows that are single taps.
std::shared_ptr<const Kernel> padding_kernel(const Node& node, std::vector<Window> windows) {
  for (Window& window : windows) window = {.pad_before = window.pad_before};
  return pool_kernel(node, {PoolKind::kPaddedMean, std::move(windows)});
}

KernelLaunch pool_launch(std::shared_ptr<const Kernel> kernel, Location from, const Extents& input,
                         Location to, const Extents& result) {
  const std::int64_t count = element_count(result);
  return launch_of_threads(std::move(kernel), count,
                           {from, to, count, spatial_part(input), spatial_part(result)});
}

class ConvolutionLowering final : public Lowering {
 public:
  ConvolutionLowering(const LibraryCall& call, const LoweringContext& context)
      : call_(call),
        node_(*call.anchor),
        op_(*node_.as<Convolution>()),
        precision_(context.options.precision),
        direct_(configured_kernel("direct_convolution",
                                  declare_windows(node_, op_.windows) +
                                      declare_epilogue(call, precision_) +
                                      declare_flag("kTransposed", op_.transposed))) {
    if (!may_use_cudnn(node_)) return;
    if (call.bias || call.relu) epilogue_.emplace(call, call.bias.has_value(), context);
    const auto is_uneven = [](const Window& w) { return w.pad_before != w.pad_after; };
    if (!op_.transposed && std::ranges::any_of(op_.windows, is_uneven)) {
      padding_ = padding_kernel(node_, op_.windows);
    }
  }

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    std::vector kernels = {direct_};
    if (padding_ != nullptr) kernels.push_back(padding_);
    if (epilogue_) std::ranges::copy(epilogue_->kernels(), std::back_inserter(kernels));
    return kernels;
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    const std::optional<LibraryConvolution> c = cudnn_convolution(node_, sizes, precision_);
    if (!c) return 0;
    return c->workspace_bytes + (is_padded(*c, sizes) ? bytes_of(c->input_shape) : 0);
  }

  void plan(const NodePlanner& planner) const override {
    if (std::optional<LibraryConvolution> c = cudnn_convolution(node_, planner.sizes, precision_)) {
      plan_on_cudnn(*std::move(c), planner);
    } else {
      planner.add(direct_launch(planner));
    }
  }

 private:
  [[nodiscard]] ElementType type() const { return node_.result()->element(); }
  [[nodiscard]] std::int64_t bytes_of(const Extents& shape) const {
    return element_count(shape) * size_of(type());
  }
  [[nodiscard]] bool is_padded(const LibraryConvolution& c, const Sizes& sizes) const {
    return c.input_shape != extents_of(node_.operand(0), sizes);
  }

  void plan_on_cudnn(LibraryConvolution c, const NodePlanner& planner) const {
    c.input = planner.operand(call_.operands[0]);
    c.weights = planner.operand(call_.operands[1]);
    c.result = planner.result(0);
    c.workspace = planner.scratch();
    if (is_padded(c, planner.sizes)) {
      const Location padded = c.workspace + c.workspace_bytes;
      planner.add(pool_launch(padding_, c.input, extents_of(node_.operand(0), planner.sizes),
                              padded, c.input_shape));
      c.input = padded;
    }
    planner.add(with_two_spatial_axes(c));
    if (epilogue_) {
      planner.add(epilogue_->launch(c.result, c.result_shape, bias_argument(call_, planner)));
    }
  }

  [[nodiscard]] KernelLaunch direct_launch(const NodePlanner& planner) const {
    const Extents input = extents_of(node_.operand(0), planner.sizes);
    const Extents result = extents_of(node_.result(), planner.sizes);
    const std::int64_t count = element_count(result);
    const std::int64_t group_inputs = input[1] / op_.groups;
    const std::int64_t terms =
        group_inputs * element_count(spatial_part(extents_of(node_.operand(1), planner.sizes)));
    if (terms > std::numeric_limits<std::int32_t>::max()) {
      unsupported("a convolution sums over ", terms, " weights");
    }
    const std::int32_t lanes = lanes_for_sums(count, terms);
    return launch_of_threads(
        direct_, count * lanes,
        {planner.operand(call_.operands[0]), planner.operand(call_.operands[1]),
         bias_argument(call_, planner), planner.result(0), count, op_.groups, group_inputs,
         result[1] / op_.groups, lanes, spatial_part(input), spatial_part(result)});
  }

  LibraryCall call_;
  const Node& node_;
  const Convolution& op_;
  Precision precision_;
  std::shared_ptr<const Kernel> direct_;
  std::shared_ptr<const Kernel> padding_;  // These two go around a call of cuDNN,
  std::optional<EpiloguePass> epilogue_;   // and are empty if it needs none.
};

class PoolLowering final : public OneKernelLowering {
 public:
  using OneKernelLowering::OneKernelLowering;

  void plan(const NodePlanner& planner) const override {
    planner.add(pool_launch(kernel(), planner.operand(0),
                            extents_of(planner.node.operand(0), planner.sizes), planner.result(0),
                            extents_of(planner.node.result(), planner.sizes)));
  }
};

}  // namespace

std::unique_ptr<Lowering> lower_convolution(const LibraryCall& call,
                                            const LoweringContext& context) {
  return std::make_unique<ConvolutionLowering>(call, context);
}

std::unique_ptr<Lowering> lower_pool(const Node& node) {
  return std::make_unique<PoolLowering>(pool_kernel(node, *node.as<Pool>()));
}

}  // namespace fuseline::cuda
