#include "backends/cuda/window/limits.h"

#include <algorithm>
#include <limits>

#include "passes/windows/body.h"

namespace fuseline::cuda {

const std::vector<Window>& windows_of(const Node& node) {
  const auto* pool = node.as<Pool>();
  return pool != nullptr ? pool->windows : node.as<Convolution>()->windows;
}

bool may_use_cudnn(const Node& node) {
  const std::int64_t groups = node.as<Convolution>()->groups;
  const bool has_single_channels = groups > 1 && node.operand(0)->shape()[1] == groups;
  return node.result()->element() != ElementType::kFloat64 && !has_single_channels;
}

bool suits_channelwise_kernel(const Node& node) {
  constexpr std::int64_t kMostUnrolledTaps = 128;
  constexpr std::int64_t kLongestReach = 1 << 16;
  constexpr std::int64_t kMostChannels = 1 << 20;
  if (node.as<Pool>() == nullptr && (!is_depthwise(node) || node.as<Convolution>()->transposed)) {
    return false;
  }
  const Value* x = node.operand(0);
  const Dim& channels = x->shape()[1];
  if (x->element() == ElementType::kFloat64 || x->rank() > 4 || !channels.is_constant() ||
      channels == 0 || channels.constant() > kMostChannels) {
    return false;
  }
  std::int64_t taps = 1;
  for (const Window& w : windows_of(node)) {
    if (std::max({w.span(), w.stride, w.pad_before, w.pad_after}) > kLongestReach) return false;
    taps *= w.size;
  }
  return taps <= kMostUnrolledTaps;
}

bool suits_implicit_matmul(const Node& node, Precision precision) {
  // The tensor cores' sums lose a little with each term, and the kernel holds offsets in 32 bits.
  constexpr std::int64_t kMostPatchElements = 1 << 18;
  constexpr std::int64_t kLongestReach = 1 << 20;
  const auto* op = node.as<Convolution>();
  if (op == nullptr || op->groups != 1 || op->transposed || is_depthwise(node)) return false;
  const Value* weights = node.operand(1);
  if (!may_use_tensor_cores(weights->element(), precision) || !is_static(weights->shape())) {
    return false;
  }
  const std::int64_t count = element_count(weights->shape()).constant();
  return count > 0 && count <= std::numeric_limits<int>::max() / 4 &&
         count / weights->shape()[0].constant() <= kMostPatchElements &&
         node.operand(0)->shape()[1].is_constant() &&
         std::ranges::all_of(op->windows, [](const Window& w) {
           return std::max(w.pad_before, w.pad_after) < kLongestReach;
         });
}

bool suits_cudnn_channels_last(const Node& node, Precision precision) {
  const auto* op = node.as<Convolution>();
  return op != nullptr && (op->groups > 1 || op->transposed) && may_use_cudnn(node) &&
         may_use_tensor_cores(node.result()->element(), precision) && !is_depthwise(node);
}

ChannelsLast channels_last_support(const Node& node, Precision precision) {
  if (suits_channelwise_kernel(node) || suits_implicit_matmul(node, precision)) {
    return ChannelsLast::kWithEpilogue;
  }
  return suits_cudnn_channels_last(node, precision) ? ChannelsLast::kAlone : ChannelsLast::kNo;
}

}  // namespace fuseline::cuda
