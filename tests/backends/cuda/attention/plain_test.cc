#include <gmock/gmock.h>

#include <limits>

#include "backends/device.h"
#include "graph/host_tensor.h"
#include "runtime/engine.h"
#include "tests/backends/cuda/plans.h"
#include "tests/support/attention_graphs.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

constexpr AttentionForm kPlainForm = {.type = ElementType::kBFloat16, .width = 64, .heads = 8};

std::string first_step_on(const Target& target, const AttentionForm& form, const InputSpec& spec) {
  const BackendOptions options = {{.target = target}};
  const auto graph = std::make_shared<Graph>(attention_graph(form));
  optimize(*graph, options.passes);
  const PlanSummary plan = cuda::make_executable(graph, options)->describe(spec.sizes);
  return plan.steps.front().action + " " + plan.steps.front().detail;
}

bool is_on_cudnn(const AttentionForm& form, const InputSpec& spec,
                 const Target& target = Target::h100()) {
  return first_step_on(target, form, spec).starts_with("cudnn");
}

TEST(CudnnAttention, GoesToCudnnWhereTheWorkRepaysItsPlanning) {
  EXPECT_TRUE(is_on_cudnn(kPlainForm, attention_sizes(2, 4, 512, 512)));
  EXPECT_FALSE(is_on_cudnn(kPlainForm, attention_sizes(2, 4, 500, 500)));
  EXPECT_TRUE(is_on_cudnn(kPlainForm, attention_sizes(2, 4, 5000, 5000)));
  EXPECT_FALSE(is_on_cudnn(kPlainForm, attention_sizes(1, 1, 128, 128)));
  EXPECT_FALSE(is_on_cudnn(kPlainForm, attention_sizes(64, 4, 1, 8192)));
  EXPECT_FALSE(is_on_cudnn(kPlainForm, attention_sizes(2, 4, 512, 512), Target::a100()));
}

TEST(CudnnAttention, KeepsFromCudnnWhatItWouldLeaveOut) {
  const InputSpec sizes = attention_sizes(2, 4, 512, 1024);
  AttentionForm gated = kPlainForm;
  gated.has_gate = true;
  EXPECT_FALSE(is_on_cudnn(gated, sizes));
  AttentionForm masked = kPlainForm;
  masked.mask = AttentionForm::Mask::kAdded;
  EXPECT_FALSE(is_on_cudnn(masked, sizes));
  AttentionForm after_a_cache = kPlainForm;
  after_a_cache.causal = AttentionForm::Causal::kSelected;
  EXPECT_FALSE(is_on_cudnn(after_a_cache, sizes));
}

TEST(CudnnAttention, GivesCudnnOneBatchAndGroupedHeads) {
  AttentionForm form = kPlainForm;
  form.group = 3;
  form.causal = AttentionForm::Causal::kSelected;
  EXPECT_EQ(first_step_on(Target::h100(), form, attention_sizes(2, 5, 256, 256)),
            "cudnnAttention bfloat16 [10,24,256,64] over [10,8,256,64] causal");
}

// The reference back end would take minutes, so the unfused graph runs on the GPU.
void expect_plain_conforms(const AttentionForm& form, const InputSpec& spec) {
  const Target target = find_target(Device::kCuda);
  ASSERT_EQ(is_on_cudnn(form, spec, target), target.has_warpgroup_mma);
  const GraphSource source = source_of(attention_graph(form));
  const Tensors inputs = make_inputs(source, spec);
  set_real(inputs.at("q"), 5, std::numeric_limits<double>::quiet_NaN());
  set_real(inputs.at("k"), inputs.at("k").size() - 1, std::numeric_limits<double>::quiet_NaN());
  expect_passed(check_case(
      source, std::vector<DataSet>{{"random", inputs}},
      std::vector{configuration_of(engine_options({}, target))},
      {.allow_nan = true,
       .baseline = engine_options({.precision = Precision::kStrict, .fusion = false}, target)}));
}

TEST(CudnnAttention, ConformsOnGpu) {
  REQUIRE_GPU();
  AttentionForm form = kPlainForm;
  form.spread = 16;
  expect_plain_conforms(form, attention_sizes(1, 1, 1024, 1088));
}

TEST(CudnnAttention, CausalGroupsConformOnGpu) {
  REQUIRE_GPU();
  expect_plain_conforms({.type = ElementType::kFloat16,
                         .width = 80,
                         .group = 2,
                         .causal = AttentionForm::Causal::kSelected},
                        attention_sizes(2, 1, 1024, 1024));
}

}  // namespace
}  // namespace fuseline
