#include <algorithm>
#include <limits>

#include "backends/cuda/codegen/epilogue.h"
#include "backends/cuda/dispatch.h"
#include "backends/cuda/simple/simple_kernel.h"

namespace fuseline::cuda {
namespace {

// In multiply-adds. Below it, the plain kernel finishes within the latency of a call of cuDNN.
constexpr double kLeastCudnnWork = 1 << 23;
constexpr std::int64_t kLargestCudnnTensor = std::numeric_limits<std::int32_t>::max();

std::string declare_windows(const Node& node, const std::vector<Window>& windows) {
  std::string rows;
  for (const Window& w : windows) {
    absl::StrAppend(&rows, "{", w.size, ", ", w.stride, ", ", w.dilation, ", ", w.pad_before,
                    "}, ");
  }
  return absl::StrCat(declare_type("Element", node.result()->element()),
                      "constexpr int kRank = ", windows.size(),
                      ";\nconstexpr Window window(int axis) {\n  constexpr Window kAll[] = {", rows,
                      "};\n  return kAll[axis];\n}\n");
}

Extents spatial_part(const Extents& shape) { return {shape.begin() + 2, shape.end()}; }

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

// cuDNN has no convolution over one axis.
void add_unit_axis(LibraryConvolution& c) {
  c.op.windows.insert(c.op.windows.begin(), Window());
  for (Extents* shape : {&c.input_shape, &c.weight_shape, &c.result_shape}) {
    shape->insert(shape->begin() + 2, 1);
  }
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
    if (!may_use_cudnn()) return;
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
    const std::optional<LibraryConvolution> c = library_convolution(sizes);
    if (!c) return 0;
    return c->workspace_bytes + (is_padded(*c, sizes) ? bytes_of(c->input_shape) : 0);
  }

  void plan(const NodePlanner& planner) const override {
    if (std::optional<LibraryConvolution> c = library_convolution(planner.sizes)) {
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

  [[nodiscard]] bool may_use_cudnn() const {
    const bool is_depthwise = op_.groups > 1 && node_.operand(0)->shape()[1] == op_.groups;
    return type() != ElementType::kFloat64 && !is_depthwise;
  }

  // Without its locations. Empty if these sizes are for the plain kernel.
  [[nodiscard]] std::optional<LibraryConvolution> library_convolution(const Sizes& sizes) const {
    LibraryConvolution c = {
        .op = op_,
        .type = type(),
        .input_shape = extents_of(node_.operand(0), sizes),
        .weight_shape = extents_of(node_.operand(1), sizes),
        .result_shape = extents_of(node_.result(), sizes),
        .tf32 = precision_ == Precision::kFast && type() == ElementType::kFloat32};
    const double work =
        static_cast<double>(element_count(op_.transposed ? c.input_shape : c.result_shape)) *
        element_count(std::span<const std::int64_t>(c.weight_shape).subspan(1));
    if (!may_use_cudnn() || work < kLeastCudnnWork || element_count(c.input_shape) == 0) {
      return std::nullopt;
    }
    if (!cudnn_pads_suffice(c)) {
      if (op_.transposed) return std::nullopt;
      pad_beforehand(c);
    }
    if (std::max(element_count(c.input_shape), element_count(c.result_shape)) >
        kLargestCudnnTensor) {
      return std::nullopt;
    }
    // The tensor-core kernels work on copies with the channels innermost, and padded.
    constexpr std::int64_t kSpare = 4 << 20;
    c.workspace_bytes = round_up(
        2 * (bytes_of(c.input_shape) + bytes_of(c.weight_shape) + bytes_of(c.result_shape)) +
            kSpare,
        256);
    return c;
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
    if (c.op.windows.size() == 1) add_unit_axis(c);
    planner.add(c);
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
    if (terms > kLargestCudnnTensor) unsupported("a convolution sums over ", terms, " weights");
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
