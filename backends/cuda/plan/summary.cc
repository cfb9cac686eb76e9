#include "absl/strings/str_join.h"
#include "backends/cuda/plan/queries.h"

namespace fuseline::cuda {
namespace {

using StepSummary = PlanSummary::Step;

StepSummary launch_summary(std::string action, std::string detail) {
  return {nullptr, std::move(action), std::move(detail), Device::kCuda, true};
}

StepSummary transfer_summary(std::string action, std::int64_t bytes) {
  return {nullptr, std::move(action), absl::StrCat(bytes, " bytes"), Device::kCuda, false};
}

StepSummary summary_of(const KernelLaunch& launch) {
  std::string detail =
      absl::StrCat("grid=", absl::StrJoin(launch.grid, "x"), " threads=", launch.threads);
  if (launch.cluster > 1) absl::StrAppend(&detail, " cluster=", launch.cluster);
  if (launch.shared_bytes > 0) absl::StrAppend(&detail, " shared=", launch.shared_bytes);
  return launch_summary(launch.kernel->entry, std::move(detail));
}

StepSummary summary_of(const MemoryFill& fill) { return transfer_summary("fill", fill.bytes); }

StepSummary summary_of(const MemoryCopy& copy) { return transfer_summary("copy", copy.bytes); }

StepSummary summary_of(const Matmul& matmul) {
  return launch_summary(
      "cublasLtMatmul",
      absl::StrCat(matmul.tf32 ? "tf32" : name_of(matmul.operand_type), " batch=", matmul.batch,
                   " m=", matmul.rows, " n=", matmul.columns, " k=", matmul.depth, " ",
                   matmul.lhs.transposed ? "T" : "N", matmul.rhs.transposed ? "T" : "N",
                   matmul.bias ? " +bias" : "", matmul.relu ? " +relu" : ""));
}

StepSummary summary_of(const LibraryConvolution& convolution) {
  return launch_summary(
      convolution.op.transposed ? "cudnnConvolutionBackwardData" : "cudnnConvolutionForward",
      absl::StrCat(convolution.tf32 ? "tf32" : name_of(convolution.type), " ",
                   to_string(convolution.input_shape), " * ", to_string(convolution.weight_shape),
                   convolution.channels_last ? " channels last" : ""));
}

StepSummary summary_of(const LibraryAttention& attention) {
  return launch_summary(
      "cudnnAttention",
      absl::StrCat(name_of(attention.type), " ", to_string(attention.query.shape), " over ",
                   to_string(attention.key.shape), attention.is_causal ? " causal" : ""));
}

StepSummary summary_of(const HostBranch& branch) {
  return {nullptr, "branch",
          absl::StrCat("the next ", branch.if_true.size(), " steps, or the ",
                       branch.if_false.size(), " after them"),
          Device::kCpu, false};
}

StepSummary summary_of(const HostLoop& loop) {
  return {nullptr, "loop", absl::StrCat("over the next ", loop.body.size(), " steps"), Device::kCpu,
          false};
}

void append_summaries(const std::vector<Step>& steps, std::vector<StepSummary>& summaries) {
  for (const Step& step : steps) {
    summaries.push_back(
        std::visit([](const auto& action) { return summary_of(action); }, step.action));
    summaries.back().node = step.node;
    if (const auto* branch = std::get_if<HostBranch>(&step.action)) {
      append_summaries(branch->if_true, summaries);
      append_summaries(branch->if_false, summaries);
    } else if (const auto* loop = std::get_if<HostLoop>(&step.action)) {
      append_summaries(loop->body, summaries);
    }
  }
}

}  // namespace

PlanSummary summarize(const Plan& plan) {
  PlanSummary summary = {.slices = plan.memory.slices, .workspace_bytes = plan.memory.arena_bytes};
  append_summaries(plan.steps, summary.steps);
  return summary;
}

}  // namespace fuseline::cuda
