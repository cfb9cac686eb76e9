#include "passes/memory_plan.h"

#include <gtest/gtest.h>

#include "ops/builder.h"

namespace fuseline {
namespace {

class MemoryPlanTest : public testing::Test {
 protected:
  static constexpr std::int64_t kRows = 8;
  static constexpr std::int64_t kBytes = kRows * 64 * 4;

  Value* step(Value* value) { return b.pointwise(PointwiseKind::kExp, {value}); }

  MemoryPlan planned(const Values& outputs, std::int64_t scratch = 0) {
    for (Value* output : outputs) graph.add_output("y", output);
    graph.tidy();
    return plan_memory(
        graph, {{"n", kRows}}, [](const Value&) { return Location{Space::kConstant}; },
        [&](const Node&) { return scratch; });
  }

  const Dim n = Dim::symbol("n");
  Graph graph;
  Builder b{graph};
  Value* x = graph.add_input("x", {ElementType::kFloat32, {n, 64}});
};

TEST_F(MemoryPlanTest, AChainAlternatesBetweenTwoSlices) {
  Value* last = step(step(step(step(step(x)))));
  const MemoryPlan plan = planned({last});
  EXPECT_EQ(plan.arena_bytes, 2 * kBytes);
  EXPECT_EQ(plan.values.at(last), Location{Space::kOutput});
  EXPECT_TRUE(plan.final_copies.empty());
}

TEST_F(MemoryPlanTest, AViewKeepsItsOwnerAlive) {
  Value* owner = step(x);
  Value* view = b.reshape(b.slice(b.reshape(owner, {2, n, 32}), 0, 1, 1), {n, 32});
  Value* other = b.slice(step(step(x)), 1, 0, 32);
  const MemoryPlan plan = planned({b.add(view, other)});
  EXPECT_EQ(plan.values.at(view), plan.values.at(owner) + kBytes / 2);
  EXPECT_EQ(plan.arena_bytes, 3 * kBytes);
}

TEST_F(MemoryPlanTest, PartsOfAConcatAreWrittenInPlace) {
  Value* second = step(x);
  const MemoryPlan plan = planned({b.concat({step(x), second}, 0)});
  EXPECT_EQ(plan.values.at(second), (Location{Space::kOutput, 0, kBytes}));
  EXPECT_EQ(plan.arena_bytes, 0);
}

TEST_F(MemoryPlanTest, AMisalignedSliceIsNotAView) {
  EXPECT_FALSE(is_free(*b.slice(b.reshape(x, {n * 64}), 0, 1, 8)->producer()));
  EXPECT_TRUE(is_free(*b.slice(b.reshape(x, {n * 64}), 0, 4, 8)->producer()));
}

TEST_F(MemoryPlanTest, OutputsThatNoNodeWritesAreCopied) {
  Value* y = step(x);
  const MemoryPlan plan = planned({y, x, y});
  ASSERT_EQ(plan.final_copies.size(), 2);
  EXPECT_EQ(plan.final_copies[0].from, Location{Space::kInput});
  EXPECT_EQ(plan.final_copies[1].from, Location{Space::kOutput});
  EXPECT_EQ(plan.final_copies[1].to, (Location{Space::kOutput, 2}));
}

TEST_F(MemoryPlanTest, ScratchLivesOnlyWhileItsNodeRuns) {
  EXPECT_EQ(planned({step(step(x))}, 1024).arena_bytes, kBytes + 1024);
}

}  // namespace
}  // namespace fuseline
