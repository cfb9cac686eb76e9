#include <gtest/gtest.h>

#include "backends/device.h"
#include "tests/support/pair_blocks.h"

namespace fuseline {
namespace {

TEST(AttentionWorkspace, TriangleAttentionNeedsSixPairTensorsAtMostOnEveryPath) {
  for (const Target& target : {Target(), Target::a100(), Target::h100()}) {
    for (const ElementType type : {ElementType::kFloat32, ElementType::kBFloat16}) {
      for (const bool incoming : {false, true}) {
        const auto graph = std::make_shared<Graph>(triangle_attention_graph(
            {.type = type, .width = 128, .hidden = 128, .mask = type, .incoming = incoming}));
        optimize(*graph, {.target = target});
        const PlanSummary plan = make_executable(graph, {.passes = {.target = target}})
                                     ->describe({{"batch", 1}, {"n", 1024}});
        EXPECT_LE(plan.workspace_bytes, (std::int64_t{6} * 128 * size_of(type)) << 20)
            << name_of(type) << " on " << target.name;
      }
    }
  }
}

}  // namespace
}  // namespace fuseline
