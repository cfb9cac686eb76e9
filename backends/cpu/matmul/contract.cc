// Contract as a batch of matrix products, or, for a few rows of constant weights, as packed panels.
#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>

#include "backends/cpu/matmul/byte_gemm.h"
#include "backends/cpu/matmul/gemm.h"
#include "backends/cpu/matmul/packed_weights.h"
#include "backends/cpu/threads/parallel.h"
#include "ops/fused/library_call.h"
#include "ops/source.h"

namespace fuseline::cpu {
namespace {

// Up to here, repacking the weights would be much of the work.
constexpr std::int64_t kFewRows = 64;

Step panels_step(const Gemm& gemm, const WeightMatrix& weights, int threads) {
  return {"packed matmul", gemm.describe(threads), 0, [weights, gemm, threads](const Frame& frame) {
            const auto& [lhs, rhs, result] = gemm.layouts;
            weights.multiply({frame.operand<float>(gemm.operands[0]) + gemm.offsets[0], lhs.stride},
                             lhs.rows, {}, {frame.result<float>(), result.stride}, threads);
          }};
}

class ContractLowering {
 public:
  explicit ContractLowering(const Node& node)
      : call_(*LibraryCall::of(node)),
        weights_(constant_of(node.operand(call_.operands[1]))),
        is_of_bytes_(is_byte_contract(node)) {}

  [[nodiscard]] bool suits_all_sizes() const {
    const std::optional<BatchedMatmul> matmul = call_.contract->as_matmul();
    return matmul && matmul->is_efficient;
  }

  // Gives no step if the tensors must be copied at these sizes, or there is nothing to sum.
  Step plan(const Sizes& sizes, int available) {
    const StridedContract contract = call_.contract->at(sizes);
    const std::optional<BatchedMatmul> matmul = contract.as_matmul();
    if (!matmul || !matmul->is_efficient || matmul->depth.extent == 0) return {};
    Gemm gemm = {.factor = static_cast<float>(contract.op.factor(sizes)),
                 .operands = call_.operands};
    for (const ContractAxis& axis : matmul->batch)
      gemm.batch_extents.push_back(axis.extent.constant());
    for (const int tensor : {0, 1, 2}) {
      gemm.layouts[tensor] = matmul->layout(tensor);
      gemm.offsets[tensor] = contract.offsets[tensor].constant();
      for (const ContractAxis& axis : matmul->batch) {
        gemm.batch_strides[tensor].push_back(axis.strides[tensor].constant());
      }
    }
    const int threads = threads_for(gemm.work(), available);
    const auto& [lhs, rhs, result] = gemm.layouts;
    if (is_of_bytes_) {
      const bool packs = weights_ != nullptr && gemm.batch() == 1 && !result.is_transposed;
      const PackedBytes* panels = packs ? packed_bytes(rhs) : nullptr;
      return byte_gemm_step(std::move(gemm), panels, threads);
    }
    if (weights_ == nullptr || gemm.batch() > 1 || lhs.rows > kFewRows || gemm.factor != 1 ||
        lhs.is_transposed || result.is_transposed) {
      return gemm_step(std::move(gemm), threads);
    }
    return panels_step(gemm, packed(rhs).matrix(), threads);
  }

 private:
  const PackedWeights& packed(const MatrixLayout& layout) {
    const std::scoped_lock lock(mutex_);
    if (packed_) return *packed_;
    const View matrix = layout.is_transposed ? View{weights_->data(), 1, layout.stride}
                                             : View{weights_->data(), layout.stride};
    return packed_.emplace(matrix, layout.rows, layout.columns);
  }

  const PackedBytes* packed_bytes(const MatrixLayout& layout) {
    const std::scoped_lock lock(mutex_);
    if (!packed_bytes_) packed_bytes_ = pack_byte_weights(*weights_, layout);
    return packed_bytes_ ? &*packed_bytes_ : nullptr;
  }

  LibraryCall call_;
  const Tensor* weights_;
  bool is_of_bytes_;
  std::mutex mutex_;
  std::optional<PackedWeights> packed_;
  std::optional<PackedBytes> packed_bytes_;
};

}  // namespace

bool is_byte_contract(const Node& node) {
  return node.as<Contract>() != nullptr && node.operand(0)->element() == ElementType::kInt8 &&
         node.result()->element() == ElementType::kInt32;
}

Lowering lower_contract(const Node& node) {
  auto lowering = std::make_shared<ContractLowering>(node);
  const auto expand = [&](Builder& builder, const Values& operands) -> Values {
    return {emit_as_matmul(builder, *node.as<Contract>(), operands, SIZE_MAX)};
  };
  Lowering with_copies;
  if (!lowering->suits_all_sizes()) {
    with_copies =
        lower_graph(node.as<Fusion>() != nullptr ? graph_of(node) : graph_of(node, expand));
  }
  return [lowering, with_copies](const Sizes& sizes, int threads) {
    Step step = lowering->plan(sizes, threads);
    return step.run || !with_copies ? step : with_copies(sizes, threads);
  };
}

}  // namespace fuseline::cpu
