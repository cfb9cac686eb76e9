#include "backends/cuda/attention/hopper.h"
#include "backends/cuda/attention/plain.h"
#include "backends/cuda/attention/streaming.h"
#include "backends/cuda/dispatch.h"
#include "ops/fused/fusion.h"

namespace fuseline::cuda {

std::unique_ptr<Lowering> lower_attention(const Node& node, const LoweringContext& context) {
  const AttentionBody body = analyze_attention(*node.as<Fusion>()->body);
  if (auto plain = lower_plain_attention(body, context.options)) return plain;
  if (auto tuned = lower_hopper_attention(body, context)) return tuned;
  return std::make_unique<StreamingAttention>(body, context.options);
}

}  // namespace fuseline::cuda
