#include "backends/cuda/window/kernels.h"

#include <algorithm>

#include "backends/cuda/dispatch.h"
#include "backends/cuda/simple/simple_kernel.h"
#include "passes/windows/body.h"

namespace fuseline::cuda {

Extents image_extents(const Value* tensor, const Sizes& sizes) {
  constexpr std::int64_t kLongestSide = (std::int64_t{1} << 31) - (1 << 20);
  const Extents shape = extents_of(tensor, sizes);
  Extents sides(shape.begin() + 1, shape.end() - 1);
  if (std::ranges::max(sides) > kLongestSide) {
    unsupported("windows slide over an axis of more than ", kLongestSide, " places in ",
                to_string(shape));
  }
  return sides;
}

std::unique_ptr<Lowering> lower_window_fusion(const Node& node, const LoweringContext& context) {
  const Graph& body = *fusion_body(node, kWindowFusion);
  const Node& anchor = *WindowBody(body).anchor;
  if (suits_channelwise_kernel(anchor)) return lower_channelwise(body, context.options);
  if (suits_cudnn_channels_last(anchor, context.options.precision)) {
    return lower_cudnn_channels_last(node, context);
  }
  return lower_implicit_matmul(body, context.options);
}

}  // namespace fuseline::cuda
