// Contract as a batch of matrix products, or, for a few rows of constant weights, as packed panels.
#include "ops/contract.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>

#include "backends/cpu/matmul/gemm.h"
#include "backends/cpu/matmul/packed_weights.h"
#include "backends/cpu/subgraph.h"
#include "backends/cpu/threads/parallel.h"
#include "graph/host_tensor.h"
#include "ops/source.h"

namespace fuseline::cpu {
namespace {

// Up to here, repacking the weights would be much of the work.
constexpr std::int64_t kFewRows = 64;

// One of a contraction's three tensors, as a batch of matrices.
class MatrixView {
 public:
  MatrixView(const Value* value, std::string letters, std::string rows, std::string columns)
      : shape_(value->shape()),
        letters_(std::move(letters)),
        rows_(without_ones(std::move(rows))),
        columns_(without_ones(std::move(columns))) {}

  // Whether the rows are one axis, the columns another, and one of the two is dense.
  [[nodiscard]] bool suits_blas() const {
    const std::string order = without_ones(letters_);
    return order.find(rows_) != std::string::npos && order.find(columns_) != std::string::npos &&
           (order.ends_with(rows_) || order.ends_with(columns_));
  }

  [[nodiscard]] MatrixLayout layout(const Sizes& sizes) const {
    const Extents extents = evaluate(shape_, sizes);
    const auto extent = [&](const std::string& group) {
      return element_count(pick(extents, group));
    };
    const bool is_transposed = !without_ones(letters_).ends_with(columns_);
    const std::string& outer = is_transposed ? columns_ : rows_;
    const std::int64_t stride = outer.empty() ? extent(is_transposed ? rows_ : columns_)
                                              : pick(dense_strides(extents), outer).back();
    return {extent(rows_), extent(columns_), is_transposed, stride};
  }

  [[nodiscard]] Extents extents(const std::string& axes, const Sizes& sizes) const {
    return pick(evaluate(shape_, sizes), axes);
  }
  [[nodiscard]] Extents strides(const std::string& axes, const Sizes& sizes) const {
    return pick(dense_strides(evaluate(shape_, sizes)), axes);
  }

 private:
  [[nodiscard]] std::string without_ones(std::string group) const {
    std::erase_if(group, [&](char letter) { return shape_[letters_.find(letter)] == 1; });
    return group;
  }

  [[nodiscard]] Extents pick(const Extents& by_axis, const std::string& group) const {
    Extents picked;
    for (const char letter : group) picked.push_back(by_axis[letters_.find(letter)]);
    return picked;
  }

  Shape shape_;
  std::string letters_;
  std::string rows_;
  std::string columns_;
};

Step panels_step(const Gemm& gemm, const WeightMatrix& weights, int threads) {
  return {"packed matmul", gemm.describe(threads), 0,
          [weights, lhs = gemm.layouts[0], stride = gemm.layouts[2].stride,
           threads](const Frame& frame) {
            weights.multiply({frame.operand<float>(0), lhs.stride}, lhs.rows, {},
                             {frame.result<float>(), stride}, threads);
          }};
}

class ContractLowering {
 public:
  explicit ContractLowering(const Node& node)
      : op_(*node.as<Contract>()),
        views_{{{node.operand(0), op_.lhs, op_.lhs_free(), op_.summed()},
                {node.operand(1), op_.rhs, op_.summed(), op_.rhs_free()},
                {node.result(), op_.result, op_.lhs_free(), op_.rhs_free()}}},
        weights_(constant_of(node.operand(1))) {}

  [[nodiscard]] bool suits_blas(int tensor) const { return views_[tensor].suits_blas(); }

  Step plan(const Sizes& sizes, int available) {
    Gemm gemm = {.batch_extents = views_[0].extents(op_.batch(), sizes),
                 .factor = static_cast<float>(op_.factor(sizes))};
    for (std::size_t i = 0; i < views_.size(); ++i) {
      gemm.layouts[i] = views_[i].layout(sizes);
      gemm.batch_strides[i] = views_[i].strides(op_.batch(), sizes);
    }
    const int threads = threads_for(gemm.work(), available);
    const auto& [lhs, rhs, result] = gemm.layouts;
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

  const Contract& op_;
  std::array<MatrixView, 3> views_;
  const Tensor* weights_;
  std::mutex mutex_;
  std::optional<PackedWeights> packed_;
};

Value* reordered(Builder& builder, Value* value, const std::string& from, const std::string& to) {
  std::vector<int> permutation;
  for (const char letter : to) permutation.push_back(static_cast<int>(from.find(letter)));
  return builder.transpose(value, std::move(permutation));
}

}  // namespace

Lowering lower_contract(const Node& node) {
  auto lowering = std::make_shared<ContractLowering>(node);
  if (lowering->suits_blas(0) && lowering->suits_blas(1) && lowering->suits_blas(2)) {
    return [lowering](const Sizes& sizes, int threads) { return lowering->plan(sizes, threads); };
  }
  const Contract& op = *node.as<Contract>();
  Contract plain = op;
  if (!lowering->suits_blas(0)) plain.lhs = op.batch() + op.lhs_free() + op.summed();
  if (!lowering->suits_blas(1)) plain.rhs = op.batch() + op.summed() + op.rhs_free();
  if (!lowering->suits_blas(2)) plain.result = op.batch() + op.lhs_free() + op.rhs_free();
  const auto expand = [&](Builder& builder, const Values& operands) -> Values {
    Value* matmul = builder.emit(plain, {reordered(builder, operands[0], op.lhs, plain.lhs),
                                         reordered(builder, operands[1], op.rhs, plain.rhs)});
    return {reordered(builder, matmul, plain.result, op.result)};
  };
  return lower_graph(graph_of(node, expand));
}

}  // namespace fuseline::cpu
