#include <algorithm>
#include <limits>

#include "backends/cuda/codegen/epilogue.h"
#include "backends/cuda/dispatch.h"
#include "backends/cuda/matmul/bytes.h"
#include "backends/cuda/matmul/cublas.h"
#include "backends/cuda/plan/program.h"
#include "backends/cuda/simple/simple_kernel.h"

namespace fuseline::cuda {
namespace {

// In multiply-adds. Below the first, a library call is all latency; below the second, tensor cores
// gain nothing over float32.
constexpr double kLeastLibraryWork = 1 << 19;
constexpr double kLeastTf32Work = 1 << 24;
// Copying this much takes about as long as one more call.
constexpr std::int64_t kLeastCallBytes = 8 << 20;

// For all sizes, unless `contract` is for one set.
bool is_small_matmul(const StridedContract& contract) {
  constexpr std::int64_t kLongestSumForOneWarp = 4096;
  const Dim results = element_count(contract.shape(contract.op.result));
  const Dim depth = element_count(contract.shape(contract.op.summed()));
  return results == 0 || depth == 0 ||
         (is_static({results, depth}) && depth.constant() <= kLongestSumForOneWarp &&
          static_cast<double>(results.constant()) * depth.constant() < kLeastLibraryWork);
}

// The result type nearest to the node's own that cuBLASLt can give.
ElementType library_result_type(const Node& node) {
  const ElementType operand = node.operand(0)->element();
  return is_half(operand) && node.result()->element() != operand ? ElementType::kFloat32 : operand;
}

// Whether a few blocks would each walk a very long sum. The library splits one in float32, but not
// in TF32, which is then over ten times slower.
bool has_few_long_sums(const Matmul& matmul) {
  return matmul.depth >= 1 << 14 && matmul.batch * matmul.rows * matmul.columns <= 1 << 17;
}

// Room for the library to split the sums of a matmul that has too few results to fill the GPU.
std::int64_t library_workspace_bytes(const Matmul& matmul) {
  constexpr std::int64_t kLeast = 64 << 10;
  constexpr std::int64_t kFewResults = 1 << 19;
  const std::int64_t results = matmul.batch * matmul.rows * matmul.columns;
  const bool splits_more = !is_half(matmul.operand_type) && has_few_long_sums(matmul);
  const std::int64_t splits = std::min<std::int64_t>(matmul.depth / 128, splits_more ? 128 : 16);
  if (results <= kFewResults && splits > 1) return kLeast + splits * results * 4;
  // With any room, the library starts such a batch with a memset, and is no faster after it.
  return is_half(matmul.operand_type) && matmul.batch > 1 ? 0 : kLeast;
}

// The library takes one batch axis, which this puts first, and any second is a call for each index.
// It wants the result's rows contiguous, which may swap the operands: that is what this returns.
bool arrange_for_library(BatchedMatmul& matmul, bool has_bias) {
  matmul.batch.resize(2);
  std::ranges::stable_sort(matmul.batch, std::greater(),
                           [](const ContractAxis& axis) { return axis.extent.constant(); });
  const MatrixLayout result = matmul.layout(2);
  if (!result.is_transposed && (has_bias || result.stride > 1 || result.rows == 1)) return false;
  std::swap(matmul.rows, matmul.columns);
  for (ContractAxis* axis :
       {&matmul.rows, &matmul.columns, &matmul.depth, matmul.batch.data(), &matmul.batch[1]}) {
    std::swap(axis->strides[0], axis->strides[1]);
  }
  return true;
}

// An operand of one dense column counts as transposed, which keeps its leading stride aligned.
Matrices library_matrices(const BatchedMatmul& matmul, int tensor) {
  const MatrixLayout layout = matmul.layout(tensor);
  const bool is_column = tensor < 2 && layout.stride == 1 && layout.rows > 1;
  return {.transposed = layout.is_transposed || is_column,
          .leading_stride = is_column ? layout.rows : layout.stride,
          .batch_stride = matmul.batch[0].strides[tensor].constant()};
}

// The node as a contraction that the library takes, between copies and a cast.
std::shared_ptr<const Graph> spelled_for_library(const Node& node) {
  if (fusion_body(node, kStridedFusion) != nullptr) return node.as<Fusion>()->body;
  if (node.as<Contract>() == nullptr) internal_error("this matmul cannot have an epilogue");
  auto graph = std::make_shared<Graph>();
  for (const Value* operand : node.operands()) graph->add_input("", operand->type());
  Builder builder(*graph, node.name());
  Contract op = *node.as<Contract>();
  op.result_type = library_result_type(node);
  Value* result = emit_as_matmul(builder, op, graph->inputs(), 1);
  graph->add_output("", builder.cast(result, node.result()->element()));
  return graph;
}

// Runs a contraction on its tensors as they lie, on the library or the plain kernel, at the sizes
// where that is fast. At the others it copies them first.
class ContractLowering final : public Lowering {
 public:
  ContractLowering(const Node& node, const LoweringContext& context)
      : call_(*LibraryCall::of(node)),
        contract_(*call_.contract),
        operand_type_(call_.anchor->operand(0)->element()),
        is_always_direct_(!is_real(operand_type_) || is_small_matmul(contract_)),
        precision_(context.options.precision),
        capacity_(axis_capacity(std::max(call_.result->rank(), call_.anchor->operand(0)->rank()))),
        direct_(configured_kernel("direct_matmul", declare_type("Operand", operand_type_) +
                                                       declare_type("Result", result_type()) +
                                                       declare_axis_capacity(capacity_) +
                                                       declare_epilogue(call_, precision_))) {
    if (operand_type_ == ElementType::kInt8 && result_type() == ElementType::kInt32 &&
        !call_.bias && !call_.relu && !is_small_matmul(contract_)) {
      bytes_ = byte_matmul_kernel();
    }
    if (is_always_direct_) return;
    if (call_.relu) rectifier_.emplace(call_, /*adds_bias=*/false, context);
    if (!library_form(contract_)) with_copies_ = lower_as(spelled_for_library(node), context);
  }

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    std::vector all = {direct_};
    if (bytes_) all.push_back(bytes_);
    if (rectifier_) std::ranges::copy(rectifier_->kernels(), std::back_inserter(all));
    if (with_copies_) std::ranges::copy(with_copies_->kernels(), std::back_inserter(all));
    return all;
  }
  void load_libraries() const override {
    if (!is_always_direct_) load_cublas(operand_type_);
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    const StridedContract contract = contract_.at(sizes);
    if (const auto calls = library_calls(contract, sizes)) return calls->first.workspace_bytes;
    return with_copies_ && !is_small_matmul(contract) ? with_copies_->scratch_bytes(sizes) : 0;
  }

  void plan(const NodePlanner& planner) const override {
    const StridedContract contract = contract_.at(planner.sizes);
    if (const std::optional<BatchedMatmul> form = byte_form(contract)) {
      return plan_byte_matmul(bytes_, *form, operand(contract, 0, 0, planner),
                              operand(contract, 1, 0, planner), planner);
    }
    std::optional<Calls> calls = library_calls(contract, planner.sizes);
    if (!calls) {
      if (with_copies_ && !is_small_matmul(contract)) return with_copies_->plan(planner);
      return planner.add(direct_launch(contract, planner));
    }
    auto& [matmul, each, is_swapped] = *calls;
    if (call_.bias) matmul.bias = planner.operand(*call_.bias);
    matmul.workspace = matmul.workspace_bytes > 0 ? planner.scratch() : planner.result(0);
    if (rectifier_) {
      matmul.rectifier =
          rectifier_->launch(planner.result(0), {matmul.batch, matmul.rows, matmul.columns});
    }
    for (std::int64_t index = 0; index < each.extent.constant(); ++index) {
      const auto skipped = [&](int tensor) { return each.strides[tensor].constant() * index; };
      matmul.lhs.data = operand(contract, is_swapped ? 1 : 0, skipped(0), planner);
      matmul.rhs.data = operand(contract, is_swapped ? 0 : 1, skipped(1), planner);
      matmul.result.data = planner.result(0) + skipped(2) * size_of(result_type());
      planner.add(matmul);
    }
  }

 private:
  struct Calls {
    Matmul first;  // Without its locations.
    ContractAxis each;
    bool is_swapped;
  };

  [[nodiscard]] ElementType result_type() const { return call_.result->element(); }

  [[nodiscard]] Location operand(const StridedContract& contract, int tensor, std::int64_t skipped,
                                 const NodePlanner& planner) const {
    return planner.operand(call_.operands[tensor]) +
           (contract.offsets[tensor].constant() + skipped) * size_of(operand_type_);
  }

  // The library needs aligned addresses, and is slow without aligned strides. A copy may have them.
  [[nodiscard]] bool is_aligned(BatchedMatmul matmul, int tensor, const Dim& offset) const {
    const auto is_whole = [&](const Dim& elements) {
      return (elements * size_of(operand_type_)).is_multiple_of(kValueAlignment);
    };
    for (const ContractAxis& side : {matmul.rows, matmul.columns, matmul.depth}) {
      if (side.strides[tensor] != 1) matmul.batch.push_back(side);
    }
    return is_whole(offset) && std::ranges::all_of(matmul.batch, [&](const ContractAxis& axis) {
             return is_whole(axis.strides[tensor]);
           });
  }

  // Whether a call for each index of the shorter batch axis costs less than a copy.
  [[nodiscard]] bool has_long_calls(const BatchedMatmul& m) const {
    const Dim smallest = min(m.rows.extent * m.columns.extent,
                             min(m.rows.extent, m.columns.extent) * m.depth.extent);
    const Dim bytes = max(m.batch[0].extent, m.batch[1].extent) * smallest * size_of(operand_type_);
    return m.batch.size() == 2 && call_.result == call_.anchor->result() && bytes.is_constant() &&
           bytes.constant() >= kLeastCallBytes;
  }

  [[nodiscard]] std::optional<BatchedMatmul> library_form(const StridedContract& contract) const {
    std::optional<BatchedMatmul> form = contract.as_matmul();
    if (!form || !form->is_efficient || library_result_type(*call_.anchor) != result_type()) {
      return std::nullopt;
    }
    const bool is_one_call = form->batch.size() <= 1;
    for (const int tensor : {0, 1, 2}) {
      if (is_one_call && !call_.is_view[tensor]) continue;
      if (!is_aligned(*form, tensor, contract.offsets[tensor])) return std::nullopt;
    }
    return is_one_call || has_long_calls(*form) ? form : std::nullopt;
  }

  // Empty if the kernel for bytes is not for these sizes, as when its tiles would be nearly empty.
  [[nodiscard]] std::optional<BatchedMatmul> byte_form(const StridedContract& contract) const {
    constexpr std::int64_t kFewestResults = 64;
    if (!bytes_ || is_small_matmul(contract)) return std::nullopt;
    const std::optional<BatchedMatmul> form = contract.as_matmul();
    if (!form || form->batch.size() > 1) return std::nullopt;
    const std::int64_t results = (form->rows.extent * form->columns.extent).constant();
    return form->batch.empty() || results >= kFewestResults ? form : std::nullopt;
  }

  // Empty if the library is not for these sizes.
  [[nodiscard]] std::optional<Calls> library_calls(const StridedContract& contract,
                                                   const Sizes& sizes) const {
    if (is_always_direct_ || is_small_matmul(contract)) return std::nullopt;
    std::optional<BatchedMatmul> form = library_form(contract);
    if (!form) return std::nullopt;
    const bool is_swapped = arrange_for_library(*form, call_.bias.has_value());
    Matmul p = {.operand_type = operand_type_,
                .result_type = result_type(),
                .batch = form->batch[0].extent.constant(),
                .rows = form->rows.extent.constant(),
                .columns = form->columns.extent.constant(),
                .depth = form->depth.extent.constant(),
                .lhs = library_matrices(*form, 0),
                .rhs = library_matrices(*form, 1),
                .result = library_matrices(*form, 2),
                .factor = contract.op.factor(sizes),
                .relu = call_.relu};

    constexpr double kLeastMatrixWork = 512;
    const double matrix_work = static_cast<double>(p.rows * p.columns) * p.depth;
    const std::int64_t largest =
        std::max({p.batch, p.rows, p.columns, p.depth, p.lhs.leading_stride, p.rhs.leading_stride,
                  p.result.leading_stride});
    if (matrix_work < kLeastMatrixWork || largest > std::numeric_limits<std::int32_t>::max()) {
      return std::nullopt;
    }
    p.tf32 = precision_ == Precision::kFast && p.operand_type == ElementType::kFloat32 &&
             matrix_work * p.batch >= kLeastTf32Work &&
             std::min({p.rows, p.columns, p.depth}) >= 8 && !has_few_long_sums(p);
    p.workspace_bytes = library_workspace_bytes(p);
    return Calls{p, form->batch[1], is_swapped};
  }

  [[nodiscard]] Extents paired_axes(const StridedContract& contract,
                                    const std::string& letters) const {
    std::vector<PairedAxis> axes;
    for (const char letter : letters) {
      const auto& [extent, strides] = contract.axes.at(letter);
      axes.push_back({extent.constant(), strides[0].constant(), strides[1].constant()});
    }
    return pack_paired_axes(axes, capacity_);
  }

  // The kernel counts through the result in the order of memory.
  [[nodiscard]] KernelLaunch direct_launch(const StridedContract& contract,
                                           const NodePlanner& planner) const {
    std::string kept = contract.op.result;
    std::ranges::stable_sort(kept, std::greater(), [&](char letter) {
      return contract.axes.at(letter).strides[2].constant();
    });
    const Extents result = extents_of(call_.result, planner.sizes);
    const std::int64_t count = element_count(result);
    const std::int64_t depth = element_count(contract.shape(contract.op.summed())).constant();
    const std::int32_t lanes = lanes_for_sums(count, depth);
    return launch_of_threads(
        direct_, count * lanes,
        {operand(contract, 0, 0, planner), operand(contract, 1, 0, planner),
         bias_argument(call_, planner), planner.result(0), count, depth,
         result.empty() ? 1 : result.back(), lanes, contract.op.factor(planner.sizes),
         paired_axes(contract, kept), paired_axes(contract, contract.op.summed())});
  }

  LibraryCall call_;
  const StridedContract& contract_;
  ElementType operand_type_;
  bool is_always_direct_;
  Precision precision_;
  int capacity_;  // Of the plain kernel's lists of axes.
  std::shared_ptr<const Kernel> direct_;
  std::shared_ptr<const Kernel> bytes_;    // Null unless it multiplies int8 into int32.
  std::optional<EpiloguePass> rectifier_;  // For where the library's ReLU might lose a NaN.
  std::unique_ptr<Lowering> with_copies_;  // Null if no sizes need it.
};

}  // namespace

std::unique_ptr<Lowering> lower_contract(const Node& node, const LoweringContext& context) {
  return std::make_unique<ContractLowering>(node, context);
}

}  // namespace fuseline::cuda
