#include <array>
#include <limits>

#include "backends/cuda/driver/cudnn_graph.h"
#include "backends/cuda/execution/command.h"
#include "graph/shared_by_key.h"

namespace fuseline::cuda {
namespace {

Extents with_last_two_swapped(Extents values) {
  std::swap(values[2], values[3]);
  return values;
}

// cuDNN takes this for its fused attention only as it is spelled here, down to the unused
// logarithm. Its own attention operation has no causal mask.
std::optional<CudnnPlan> plan_cudnn_attention(const LibraryAttention& attention) {
  const LibraryAttention& a = attention;
  CudnnGraph graph;
  const CudnnTensor query = graph.argument(a.type, a.query.shape, a.query.strides);
  const CudnnTensor key = graph.argument(a.type, with_last_two_swapped(a.key.shape),
                                         with_last_two_swapped(a.key.strides));
  const CudnnTensor value = graph.argument(a.type, a.value.shape, a.value.strides);
  const CudnnTensor result = graph.argument(a.type, a.result.shape, a.result.strides);

  CudnnTensor scores =
      graph.intermediate({query.shape[0], query.shape[1], query.shape[2], key.shape[3]});
  graph.matmul(query, key, scores);
  scores = graph.pointwise(CUDNN_POINTWISE_MUL, {scores, graph.scalar_argument(4)});
  if (a.is_causal) {
    const CudnnTensor sees = graph.pointwise(
        CUDNN_POINTWISE_CMP_GE, {graph.positions(scores, 2), graph.positions(scores, 3)},
        CUDNN_DATA_BOOLEAN);
    scores =
        graph.pointwise(CUDNN_POINTWISE_BINARY_SELECT, {scores, graph.scalar_argument(4), sees});
  }
  const CudnnTensor greatest = graph.reduce_rows(CUDNN_REDUCE_TENSOR_MAX, scores);
  const CudnnTensor powers = graph.pointwise(
      CUDNN_POINTWISE_EXP, {graph.pointwise(CUDNN_POINTWISE_SUB, {scores, greatest})});
  const CudnnTensor sums = graph.reduce_rows(CUDNN_REDUCE_TENSOR_ADD, powers);
  graph.pointwise(CUDNN_POINTWISE_ADD, {greatest, graph.pointwise(CUDNN_POINTWISE_LOG, {sums})});
  graph.matmul(graph.pointwise(CUDNN_POINTWISE_DIV, {powers, sums}, cudnn_type(a.type)), value,
               result);
  return graph.plan(a.workspace_bytes);
}

// A plan is slow to make, so equal layers share one. Null if cuDNN is missing or has no kernel.
std::shared_ptr<const CudnnPlan> shared_cudnn_attention(const LibraryAttention& attention) {
  auto& on_gpu = per_gpu(gpu().device, [] { return SharedByKey<std::string, const CudnnPlan>(); });
  std::string key = absl::StrCat(name_of(attention.type), attention.is_causal ? " causal" : "");
  for (const Heads& tensor : {attention.query, attention.key, attention.value, attention.result}) {
    absl::StrAppend(&key, to_string(tensor.shape), to_string(tensor.strides));
  }
  if (auto found = on_gpu.find(key)) return found;
  std::optional<CudnnPlan> plan = has_cudnn() ? plan_cudnn_attention(attention) : std::nullopt;
  if (!plan) return nullptr;
  auto shared = std::make_shared<const CudnnPlan>(*std::move(plan));
  on_gpu.offer(key, shared);
  return shared;
}

}  // namespace

Command prepare(const LibraryAttention& attention, const Preparation& preparation) {
  const std::shared_ptr<const CudnnPlan> plan = shared_cudnn_attention(attention);
  if (plan == nullptr) return prepare(attention.substitute, preparation);
  return [plan, &a = attention](const Queue& queue) {
    const Addresses& at = queue.addresses;
    float scale = a.scale;
    float hidden_score = -std::numeric_limits<float>::infinity();
    const std::array<void*, 6> arguments = {at.pointer(a.query.data),
                                            at.pointer(a.key.data),
                                            at.pointer(a.value.data),
                                            at.pointer(a.result.data),
                                            &scale,
                                            &hidden_score};
    plan->enqueue(std::span(arguments).first(a.is_causal ? 6 : 5), at.pointer(a.workspace),
                  queue.stream);
  };
}

}  // namespace fuseline::cuda
