#include "backends/cuda/matmul/contract.h"

#include <algorithm>
#include <limits>
#include <map>

#include "backends/cuda/codegen/epilogue.h"
#include "backends/cuda/codegen/epilogue_pass.h"
#include "backends/cuda/matmul/cublas.h"
#include "backends/cuda/matmul/matrix_layout.h"
#include "backends/cuda/plan/program.h"
#include "backends/cuda/simple/simple_kernel.h"
#include "ops/builder.h"
#include "ops/contract.h"

namespace fuseline::cuda {
namespace {

// In multiply-adds. Below the first, a library call is all latency; below the second, tensor cores
// gain nothing over float32.
constexpr double kLeastLibraryWork = 1 << 19;
constexpr double kLeastTf32Work = 1 << 24;

// The size of each letter of a contraction.
class LetterSizes {
 public:
  explicit LetterSizes(const Node& node) {
    const Contract& op = *node.as<Contract>();
    for (std::size_t i = 0; i < op.lhs.size(); ++i) sizes_[op.lhs[i]] = node.operand(0)->shape()[i];
    for (std::size_t i = 0; i < op.rhs.size(); ++i) sizes_[op.rhs[i]] = node.operand(1)->shape()[i];
  }

  [[nodiscard]] Shape shape(const std::string& letters) const {
    Shape shape;
    for (const char letter : letters) shape.push_back(sizes_.at(letter));
    return shape;
  }

  // The subscripts without the letters whose size `is_one`.
  template <class Predicate>
  [[nodiscard]] Subscripts without(const Contract& op, Predicate is_one) const {
    Subscripts subscripts = {op.lhs, op.rhs, op.result};
    for (std::string* letters : {&subscripts.lhs, &subscripts.rhs, &subscripts.result}) {
      std::erase_if(*letters, [&](char letter) { return is_one(sizes_.at(letter)); });
    }
    return subscripts;
  }

  [[nodiscard]] std::int64_t extent(const std::string& letters, const Sizes& sizes) const {
    return element_count(evaluate(shape(letters), sizes));
  }

  // Of a run of letters in a tensor; 0 if the run is empty or not there.
  [[nodiscard]] std::int64_t stride(const std::string& tensor, const std::string& run,
                                    const Sizes& sizes) const {
    const std::size_t at = run.empty() ? std::string::npos : tensor.find(run.back());
    return at == std::string::npos ? 0 : extent(tensor.substr(at + 1), sizes);
  }

 private:
  std::map<char, Dim> sizes_;
};

Subscripts subscripts_of(const Node& node) {
  return LetterSizes(node).without(*node.as<Contract>(), [](const Dim& size) { return size == 1; });
}

bool is_small_matmul(std::int64_t results, std::int64_t depth) {
  constexpr std::int64_t kLongestSumForOneWarp = 4096;
  return depth == 0 || (depth <= kLongestSumForOneWarp &&
                        static_cast<double>(results) * depth < kLeastLibraryWork);
}

bool is_always_direct(const Node& node) {
  const Shape& result = node.result()->shape();
  const Shape summed = LetterSizes(node).shape(node.as<Contract>()->summed());
  return !is_real(node.operand(0)->element()) ||
         (is_static(result) && is_static(summed) &&
          is_small_matmul(element_count(result).constant(), element_count(summed).constant()));
}

// The result type nearest to the node's own that cuBLASLt can give.
ElementType library_result_type(const Node& node) {
  const ElementType operand = node.operand(0)->element();
  return is_half(operand) && node.result()->element() != operand ? ElementType::kFloat32 : operand;
}

// A contraction as the library sees it.
struct LibraryForm {
  Subscripts subscripts;
  MatrixLayout layout;
};

std::optional<LibraryForm> library_form(const Node& node, const Subscripts& subscripts) {
  std::optional<MatrixLayout> layout = find_matrix_layout(subscripts);
  if (!layout || library_result_type(node) != node.result()->element()) return std::nullopt;
  return LibraryForm{subscripts, *std::move(layout)};
}

// Room for the library to split the sums of a matmul that has too few results to fill the GPU.
std::int64_t library_workspace_bytes(const Matmul& matmul) {
  constexpr std::int64_t kLeast = 64 << 10;
  constexpr std::int64_t kFewResults = 1 << 19;
  constexpr std::int64_t kMostSplits = 16;
  const std::int64_t results = matmul.batch * matmul.rows * matmul.columns;
  const std::int64_t splits = std::min(matmul.depth / 128, kMostSplits);
  return kLeast + (results <= kFewResults && splits > 1 ? splits * results * 4 : 0);
}

std::shared_ptr<const Kernel> direct_matmul_kernel(const EpilogueFusion& fusion, int capacity) {
  return configured_kernel(
      "direct_matmul", absl::StrCat(declare_type("Operand", fusion.anchor->operand(0)->element()),
                                    declare_type("Result", fusion.anchor->result()->element()),
                                    declare_axis_capacity(capacity), declare_epilogue(fusion)));
}

int axis_capacity_of(const Node& node) {
  return axis_capacity(std::max(node.result()->rank(), node.operand(0)->rank()));
}

// Runs a contraction on its tensors as they lie: on the library, or else on the plain kernel.
class ContractLowering final : public Lowering {
 public:
  ContractLowering(const EpilogueFusion& fusion, const LoweringContext& context)
      : fusion_(fusion),
        node_(*fusion.anchor),
        op_(*node_.as<Contract>()),
        letters_(node_),
        is_always_direct_(is_always_direct(node_)),
        general_form_(library_form(node_, subscripts_of(node_))),
        precision_(context.options.precision),
        direct_(direct_matmul_kernel(fusion, axis_capacity_of(node_))) {
    if (fusion.relu && !is_always_direct_) {
      rectifier_.emplace(node_.result()->element(), EpiloguePass::Parts{.relu = true}, context);
    }
  }

  // Whether that is fast: for all sizes, or for these.
  [[nodiscard]] bool suits_all_sizes() const { return is_always_direct_ || general_form_; }
  [[nodiscard]] bool suits(const Sizes& sizes) const {
    return is_small(sizes) || library_matmul(sizes);
  }

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    std::vector all = {direct_};
    if (rectifier_) std::ranges::copy(rectifier_->kernels(), std::back_inserter(all));
    return all;
  }
  void load_libraries() const override {
    if (!is_always_direct_) load_cublas(node_.operand(0)->element());
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    const std::optional<Matmul> matmul = library_matmul(sizes);
    return matmul ? matmul->workspace_bytes : 0;
  }

  void plan(const NodePlanner& planner) const override {
    std::optional<Matmul> matmul = library_matmul(planner.sizes);
    if (!matmul) {
      planner.add(direct_launch(planner));
      return;
    }
    const bool swapped = form_for(planner.sizes)->layout.swapped;
    matmul->lhs.data = planner.operand(fusion_.operands[swapped ? 1 : 0]);
    matmul->rhs.data = planner.operand(fusion_.operands[swapped ? 0 : 1]);
    matmul->result.data = planner.result(0);
    matmul->epilogue = plan_epilogue(fusion_, planner);
    matmul->workspace = planner.scratch();
    if (rectifier_) {
      matmul->rectifier =
          rectifier_->launch(planner.result(0), {matmul->batch, matmul->rows, matmul->columns});
    }
    planner.add(*matmul);
  }

 private:
  [[nodiscard]] bool is_small(const Sizes& sizes) const {
    return is_small_matmul(letters_.extent(op_.result, sizes),
                           letters_.extent(op_.summed(), sizes));
  }

  // An axis that stands in the library's way may have size 1 in this call, as attention's batch
  // often has.
  [[nodiscard]] std::optional<LibraryForm> form_for(const Sizes& sizes) const {
    if (general_form_) return general_form_;
    const auto is_one = [&](const Dim& size) { return size.evaluate(sizes) == 1; };
    return library_form(node_, letters_.without(op_, is_one));
  }

  // Without its locations. Empty if these sizes are for the plain kernel.
  [[nodiscard]] std::optional<Matmul> library_matmul(const Sizes& sizes) const {
    if (is_always_direct_ || is_small(sizes)) return std::nullopt;
    const std::optional<LibraryForm> form = form_for(sizes);
    if (!form) return std::nullopt;
    const MatrixLayout& layout = form->layout;
    const auto matrices = [&](const std::string& tensor, const std::string& rows,
                              const std::string& columns, bool transposed) -> Matrices {
      const std::string& outer = transposed ? columns : rows;
      const std::string& inner = transposed ? rows : columns;
      return {.transposed = transposed,
              .leading_stride = outer.empty() ? letters_.extent(inner, sizes)
                                              : letters_.stride(tensor, outer, sizes),
              .batch_stride = letters_.stride(tensor, layout.batch, sizes)};
    };
    const auto& [batch, rows, columns, depth, swapped] = layout;
    const std::string& lhs = swapped ? form->subscripts.rhs : form->subscripts.lhs;
    const std::string& rhs = swapped ? form->subscripts.lhs : form->subscripts.rhs;
    Matmul p = {.operand_type = node_.operand(0)->element(),
                .result_type = node_.result()->element(),
                .batch = letters_.extent(batch, sizes),
                .rows = letters_.extent(rows, sizes),
                .columns = letters_.extent(columns, sizes),
                .depth = letters_.extent(depth, sizes),
                .lhs = matrices(lhs, rows, depth, is_transposed(lhs, rows, depth)),
                .rhs = matrices(rhs, depth, columns, is_transposed(rhs, depth, columns)),
                .result = matrices(form->subscripts.result, rows, columns, false),
                .factor = op_.factor(sizes)};

    constexpr double kLeastMatrixWork = 512;
    const double matrix_work = static_cast<double>(p.rows * p.columns) * p.depth;
    const std::int64_t largest =
        std::max({p.batch, p.rows, p.columns, p.depth, p.lhs.leading_stride, p.rhs.leading_stride,
                  p.result.leading_stride});
    if (matrix_work < kLeastMatrixWork || largest > std::numeric_limits<std::int32_t>::max()) {
      return std::nullopt;
    }
    p.tf32 = precision_ == Precision::kFast && p.operand_type == ElementType::kFloat32 &&
             matrix_work * p.batch >= kLeastTf32Work && std::min({p.rows, p.columns, p.depth}) >= 8;
    p.workspace_bytes = library_workspace_bytes(p);
    return p;
  }

  [[nodiscard]] Extents paired_axes(const std::string& letters, const Sizes& sizes) const {
    std::vector<PairedAxis> axes;
    for (const char letter : letters) {
      const std::string run = {letter};
      axes.push_back({letters_.extent(run, sizes), letters_.stride(op_.lhs, run, sizes),
                      letters_.stride(op_.rhs, run, sizes)});
    }
    return pack_paired_axes(axes, axis_capacity_of(node_));
  }

  [[nodiscard]] KernelLaunch direct_launch(const NodePlanner& planner) const {
    const Sizes& sizes = planner.sizes;
    const Extents result = extents_of(node_.result(), sizes);
    const std::int64_t count = element_count(result);
    const std::int64_t depth = letters_.extent(op_.summed(), sizes);
    const std::int32_t lanes = lanes_for_sums(count, depth);
    return launch_of_threads(
        direct_, count * lanes,
        {planner.operand(fusion_.operands[0]), planner.operand(fusion_.operands[1]),
         bias_argument(fusion_, planner), planner.result(0), count, depth,
         result.empty() ? 1 : result.back(), lanes, op_.factor(sizes),
         paired_axes(op_.result, sizes), paired_axes(op_.summed(), sizes)});
  }

  EpilogueFusion fusion_;
  const Node& node_;
  const Contract& op_;
  LetterSizes letters_;
  bool is_always_direct_;
  std::optional<LibraryForm> general_form_;
  Precision precision_;
  std::shared_ptr<const Kernel> direct_;
  std::optional<EpiloguePass> rectifier_;  // For where the library's ReLU might lose a NaN.
};

Value* reorder_letters(Builder& builder, Value* x, const std::string& from, const std::string& to) {
  std::vector<int> permutation;
  for (const char letter : to) permutation.push_back(static_cast<int>(from.find(letter)));
  return builder.transpose(x, std::move(permutation));
}

// The contraction as one that the library takes, between transposes and a cast.
std::shared_ptr<const Graph> spelled_for_library(const Node& node) {
  const LetterSizes letters(node);
  const Subscripts given = subscripts_of(node);
  const Subscripts wanted = nearest_with_layout(given);
  auto graph = std::make_shared<Graph>();
  Builder builder(*graph, node.name());
  const auto operand = [&](int index, const std::string& from, const std::string& to) {
    Value* input = graph->add_input(absl::StrCat("in", index), node.operand(index)->type());
    return reorder_letters(builder, builder.reshape(input, letters.shape(from)), from, to);
  };

  Contract op = *node.as<Contract>();
  op.lhs = wanted.lhs;
  op.rhs = wanted.rhs;
  op.result = wanted.result;
  op.result_type = library_result_type(node);
  Value* result =
      builder.emit(op, {operand(0, given.lhs, wanted.lhs), operand(1, given.rhs, wanted.rhs)});
  result = builder.cast(result, node.result()->element());
  result = reorder_letters(builder, result, wanted.result, given.result);
  graph->add_output("out", builder.reshape(result, node.result()->shape()));
  graph->tidy();
  return graph;
}

// Transposes the tensors of a contraction for the library, at the sizes that need it.
class TransposingLowering final : public Lowering {
 public:
  TransposingLowering(std::unique_ptr<ContractLowering> as_given,
                      std::unique_ptr<Lowering> transposed)
      : as_given_(std::move(as_given)), transposed_(std::move(transposed)) {}

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    std::vector<std::shared_ptr<const Kernel>> all = transposed_->kernels();
    std::ranges::copy(as_given_->kernels(), std::back_inserter(all));
    return all;
  }
  void load_libraries() const override { transposed_->load_libraries(); }
  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    return way_for(sizes).scratch_bytes(sizes);
  }
  void plan(const NodePlanner& planner) const override { way_for(planner.sizes).plan(planner); }

 private:
  [[nodiscard]] const Lowering& way_for(const Sizes& sizes) const {
    return as_given_->suits(sizes) ? *as_given_ : *transposed_;
  }

  std::unique_ptr<ContractLowering> as_given_;
  std::unique_ptr<Lowering> transposed_;
};

}  // namespace

std::unique_ptr<Lowering> lower_contract(const EpilogueFusion& fusion,
                                         const LoweringContext& context) {
  auto as_given = std::make_unique<ContractLowering>(fusion, context);
  if (as_given->suits_all_sizes()) return as_given;
  if (fusion.bias || fusion.relu) internal_error("this matmul cannot have an epilogue");
  return std::make_unique<TransposingLowering>(
      std::move(as_given), lower_as(spelled_for_library(*fusion.anchor), context));
}

}  // namespace fuseline::cuda
