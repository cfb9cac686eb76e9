// The kernels of the outer product mean and of pair-weighted averaging, at sizes that fill tiles.
#include <gmock/gmock.h>

#include "tests/backends/cuda/plans.h"
#include "tests/support/conformance.h"
#include "tests/support/live_weights.h"
#include "tests/support/msa_blocks.h"

namespace fuseline {
namespace {

void expect_clean_kernels(Graph graph, const std::string& entry, int count) {
  const PassOptions options = {.target = Target::h100()};
  optimize(graph, options);
  for (const auto& kernel : cuda::kernels_of(graph, options)) {
    if (kernel->entry != entry) continue;
    const cuda::CompiledKernel result = cuda::compile(*kernel, options.target);
    EXPECT_EQ(result.spilled_bytes(), 0) << result.log;
    EXPECT_THAT(result.log, testing::Not(testing::ContainsRegex("Performance Loss|warning")));
    --count;
  }
  EXPECT_EQ(count, 0);
}

struct OuterProductCase {
  const char* name;
  OuterProductForm form;

  friend void PrintTo(const OuterProductCase& self, std::ostream* out) { *out << self.name; }
};

class OuterProductKernel : public testing::TestWithParam<OuterProductCase> {};

TEST_P(OuterProductKernel, CompilesWithoutSpillsOrSerializedMatmuls) {
  expect_clean_kernels(outer_product_mean_graph(GetParam().form), "fused_outer_product", 1);
}

// More steps than slots, and then more tiles than blocks.
TEST_P(OuterProductKernel, ConformsOnGpu) {
  REQUIRE_GPU();
  expect_conforms(outer_product_mean_graph(GetParam().form),
                  {alignment_of(1, 261, 9), alignment_of(70, 2, 1), alignment_of(1, 3, 19)});
}

INSTANTIATE_TEST_SUITE_P(Forms, OuterProductKernel,
                         testing::Values(OuterProductCase{"Mixed", {.is_mixed = true}},
                                         OuterProductCase{"NarrowSides",
                                                          {.type = ElementType::kFloat16,
                                                           .lhs_width = 16,
                                                           .rhs_width = 16,
                                                           .channels = 138}},
                                         OuterProductCase{"UnequalSides",
                                                          {.rhs_width = 16, .channels = 64}}),
                         testing::PrintToStringParamName());

TEST(AveragingKernels, CompileWithoutSpillsOrSerializedMatmuls) {
  expect_clean_kernels(pair_weighted_averaging_graph({}), "fused_projection", 3);
}

TEST(AveragingKernels, ConformOnGpu) {
  REQUIRE_GPU();
  expect_conforms(pair_weighted_averaging_graph({}), {alignment_of(1, 18, 21)});
  expect_conforms(pair_weighted_averaging_graph({.has_output_projection = false}),
                  {alignment_of(2, 3, 17)});
}

}  // namespace
}  // namespace fuseline
