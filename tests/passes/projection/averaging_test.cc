#include "graph/print.h"
#include "ops/fused/planes.h"
#include "tests/passes/projection/support.h"
#include "tests/support/conformance.h"
#include "tests/support/live_weights.h"
#include "tests/support/msa_blocks.h"

namespace fuseline {
namespace {

TEST(Averaging, StoresOnlyItsValuesAndTheirMeans) {
  constexpr std::int64_t kRows = 512 * 256;
  const auto graph =
      std::make_shared<Graph>(optimized_for_h100(pair_weighted_averaging_graph({.batch = 1})));
  EXPECT_EQ(projection_fusions(*graph), 3) << to_string(*graph);
  const ProjectionBody last = analyze_projection(*graph->nodes().back()->as<Fusion>()->body);
  EXPECT_TRUE(last.chain && last.has_planes) << to_string(*graph);
  const MemoryPlan plan = plan_memory(
      *graph, {{"m", 512}, {"n", 256}}, [](const Value&) { return Location{}; },
      [](const Node&) { return 0; });
  EXPECT_LE(plan.arena_bytes, kRows * (2 * 256 + 16) * 2);
}

CONFORMANCE_TEST(Averaging, TakesAnySizesAndBothTypes) {
  expect_conforms(pair_weighted_averaging_graph({.width = 32, .heads = 4, .head_width = 16}),
                  {alignment_of(2, 3, 5), alignment_of(1, 17, 1)});
  expect_conforms(pair_weighted_averaging_graph({.type = ElementType::kFloat16,
                                                 .width = 32,
                                                 .heads = 8,
                                                 .head_width = 8,
                                                 .has_output_projection = false}),
                  {alignment_of(1, 2, 19)});
}

CONFORMANCE_TEST(Averaging, TakesLiveWeights) {
  expect_conforms_live(pair_weighted_averaging_graph({.width = 32, .heads = 2}),
                       {alignment_of(1, 3, 5)}, {.is_mixed = true});
}

}  // namespace
}  // namespace fuseline
