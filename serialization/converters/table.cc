#include "graph/fork.h"
#include "serialization/converters/converters.h"
#include "serialization/converters/microsoft/microsoft.h"

namespace fuseline {

const std::map<std::string, OpSupport>& supported_ops() {
  const ForkGuard guard;
  static const auto kOps = [] {
    std::map<std::string, OpSupport> ops;
    for (const OpFamily& family : {
             activation_ops(),    arithmetic_ops(),  attention_ops(),    batch_norm_ops(),
             control_flow_ops(),  determinant_ops(), indexing_ops(),     loss_ops(),
             normalization_ops(), matmul_ops(),      quantization_ops(), random_ops(),
             recurrent_ops(),     reduction_ops(),   resize_ops(),       retired_ops(),
             sampling_ops(),      selection_ops(),   sequence_ops(),     shape_ops(),
             signal_ops(),        slicing_ops(),     window_ops(),       window_place_ops(),
         }) {
      for (const OpSupport& support : family) ops.emplace(support.op, support);
    }
    for (const OpFamily& family : {
             microsoft_attention_ops(),
             microsoft_fused_ops(),
             microsoft_group_query_ops(),
             microsoft_normalization_ops(),
             microsoft_quantized_ops(),
         }) {
      for (const OpSupport& support : family) {
        ops.emplace(absl::StrCat(kMicrosoftDomain, ".", support.op), support);
      }
    }
    return ops;
  }();
  return kOps;
}

const OpSupport* find_support(const OnnxNode& node) {
  if (node.op.find('.') != std::string::npos) return nullptr;
  const auto found =
      supported_ops().find(node.domain.empty() ? node.op : absl::StrCat(node.domain, ".", node.op));
  return found != supported_ops().end() ? &found->second : nullptr;
}

}  // namespace fuseline
