#include <gmock/gmock.h>

#include "backends/cuda/backend.h"
#include "backends/cuda/driver/compiler.h"
#include "backends/device.h"
#include "passes/attention/body.h"
#include "tests/backends/cuda/plans.h"
#include "tests/support/attention_graphs.h"
#include "tests/support/conformance.h"
#include "tests/support/pair_blocks.h"

namespace fuseline {
namespace {

struct HopperCase {
  const char* name;
  AttentionForm form;

  friend void PrintTo(const HopperCase& self, std::ostream* out) { *out << self.name; }
};

class HopperAttention : public testing::TestWithParam<HopperCase> {
 protected:
  static std::shared_ptr<Graph> fused_graph() {
    auto graph = std::make_shared<Graph>(attention_graph(GetParam().form));
    optimize(*graph, {.target = Target::h100()});
    return graph;
  }
};

TEST_P(HopperAttention, CompilesWithoutSpillsOrSerializedMatmuls) {
  int compiled = 0;
  for (const auto& kernel : cuda::kernels_of(*fused_graph(), {.target = Target::h100()})) {
    if (kernel->entry != "hopper_attention_kernel") continue;
    const cuda::CompiledKernel result = cuda::compile(*kernel, Target::h100());
    EXPECT_EQ(result.spilled_bytes(), 0) << result.log;
    EXPECT_THAT(result.log, testing::Not(testing::ContainsRegex("Performance Loss|warning")));
    ++compiled;
  }
  EXPECT_GT(compiled, 0);
}

// The many rows make each shape of item the fastest in turn, and give each block several items.
TEST_P(HopperAttention, ConformsOnGpu) {
  REQUIRE_GPU();
  expect_conforms(attention_graph(GetParam().form),
                  {attention_sizes(2, 2, 67, 203), attention_sizes(1, 70, 250, 9),
                   attention_sizes(1, 199, 150, 8), attention_sizes(2, 131, 70, 16)});
}

using enum ElementType;
using Bias = AttentionForm::Bias;
using Mask = AttentionForm::Mask;

INSTANTIATE_TEST_SUITE_P(
    Forms, HopperAttention,
    testing::Values(HopperCase{"LargeScores",
                               {.type = kBFloat16,
                                .bias = Bias::kAlongKeys,
                                .mask = Mask::kAdded,
                                .has_gate = true,
                                .spread = 32}},
                    HopperCase{"NarrowHeads",
                               {.type = kFloat16,
                                .width = 8,
                                .bias = Bias::kAlongQueries,
                                .mask = Mask::kSelected,
                                .zeroes_blind_queries = true,
                                .spread = 4}},
                    HopperCase{"Width48",
                               {.type = kBFloat16, .width = 48, .heads = 1, .mask = Mask::kFilled}},
                    HopperCase{"Width40",
                               {.type = kBFloat16,
                                .width = 40,
                                .heads = 2,
                                .bias = Bias::kAlongKeys,
                                .mask = Mask::kAdded,
                                .has_gate = true}},
                    HopperCase{"Width104",
                               {.type = kFloat16,
                                .width = 104,
                                .heads = 1,
                                .bias = Bias::kAlongKeys,
                                .has_gate = true}}),
    testing::PrintToStringParamName());

TEST(HopperAttentionPlan, CopiesABiasOnlyIfItsLinesAreMisaligned) {
  const BackendOptions options = {.passes = {.target = Target::h100()}};
  const auto graph =
      std::make_shared<Graph>(attention_graph({.type = kFloat16, .bias = Bias::kAlongKeys}));
  optimize(*graph, options.passes);
  const auto steps = [&](std::int64_t keys) {
    return cuda::make_executable(graph, options)
        ->describe(attention_sizes(1, 3, 50, keys).sizes)
        .steps.size();
  };
  EXPECT_EQ(steps(40), 1);
  EXPECT_EQ(steps(41), 2);
}

TEST(HopperAttentionPlan, AWideMatmulScalesTheQueries) {
  Graph graph = triangle_attention_graph({.type = kBFloat16, .width = 1024, .hidden = 128});
  optimize(graph, {.target = Target::h100()});
  std::vector<double> scales;
  for (const Node* node : graph.nodes()) {
    const Graph* body = fusion_body(*node, kAttentionFusion);
    if (body != nullptr) scales.push_back(analyze_attention(*body).scale);
  }
  EXPECT_THAT(scales, testing::ElementsAre(1));
}

TEST(HopperAttentionPlan, TakesEverySliceOfATriangleAttention) {
  Graph graph = triangle_attention_graph({.type = kBFloat16, .width = 128, .hidden = 128});
  const PassOptions options = {.target = Target::h100(),
                               .slicing = {4, {{"batch", 1}, {"n", 4096}}}};
  optimize(graph, options);
  std::vector<std::string> entries;
  for (const auto& kernel : cuda::kernels_of(graph, options)) entries.push_back(kernel->entry);
  EXPECT_THAT(entries, testing::Contains("hopper_attention_kernel"));
  EXPECT_THAT(entries, testing::Not(testing::Contains(testing::HasSubstr("streaming"))));
}

}  // namespace
}  // namespace fuseline
