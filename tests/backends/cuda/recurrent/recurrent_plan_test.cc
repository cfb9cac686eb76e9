#include <gtest/gtest.h>

#include <map>

#include "backends/cuda/backend.h"
#include "backends/cuda/driver/compiler.h"
#include "backends/device.h"
#include "tests/backends/cuda/plans.h"
#include "tests/support/recurrent_models.h"

namespace fuseline::cuda {
namespace {

using LaunchCounts = std::map<std::string, int>;

std::shared_ptr<const Graph> optimized_stack(const StackModel& model, const PassOptions& options) {
  auto graph = std::make_shared<Graph>(import_graph(model.build()));
  optimize(*graph, options);
  return graph;
}

// By kernel, with all else as "other".
LaunchCounts stack_launches(const StackModel& model, const Target& target, std::int64_t batch) {
  const PassOptions options = {.target = target};
  const auto executable =
      cuda::make_executable(optimized_stack(model, options), {.passes = options});
  LaunchCounts counts;
  for (const auto& step : executable->describe({{"batch", batch}, {"steps", 9}}).steps) {
    if (step.is_launch) ++counts[step.action.starts_with("recurrent") ? step.action : "other"];
  }
  return counts;
}

TEST(RecurrentPlan, AStackWithItsHeadIsOneLaunchAtAnyBatch) {
  for (const std::int64_t batch : {1, 10, 5000}) {
    EXPECT_EQ(stack_launches({.layers = 6}, Target::h100(), batch),
              (LaunchCounts{{"recurrent_wavefront", 1}}));
  }
}

TEST(RecurrentPlan, WithoutClustersTheBatchDecidesThePath) {
  const StackModel model = {.layers = 1, .head = 0};
  EXPECT_EQ(stack_launches(model, Target::a100(), 10),
            (LaunchCounts{{"other", 1}, {"recurrent_wide", 1}}));
  EXPECT_EQ(stack_launches(model, Target::a100(), 5000),
            (LaunchCounts{{"other", 10}, {"recurrent_step", 10}}));
}

void expect_stack_compiles(const StackModel& model, const PassOptions& options) {
  const auto kernels = kernels_of(*optimized_stack(model, options), options);
  ASSERT_FALSE(kernels.empty());
  for (const auto& kernel : kernels) {
    EXPECT_EQ(compile(*kernel, options.target).spilled_bytes(), 0) << kernel->entry;
  }
}

TEST(RecurrentPlan, ALargeBatchTakesOneLaunchAStep) {
  const StackModel model = {.layers = 1, .hidden = 528, .head = 0};
  EXPECT_EQ(stack_launches(model, Target::h100(), 256),
            (LaunchCounts{{"other", 1}, {"recurrent_step", 1}, {"recurrent_tiled_step", 9}}));
  expect_stack_compiles(model, {.target = Target::h100()});
}

TEST(RecurrentPlan, ANarrowLayerIsStepwiseAtAHugeBatch) {
  const StackModel model = {.layers = 1, .hidden = 8, .head = 0};
  EXPECT_EQ(stack_launches(model, Target::h100(), 5000),
            (LaunchCounts{{"recurrent_wavefront", 1}}));
  EXPECT_EQ(stack_launches(model, Target::h100(), 50'000),
            (LaunchCounts{{"other", 10}, {"recurrent_step", 10}}));
  for (const Target& target : each_architecture()) expect_stack_compiles(model, {.target = target});
}

TEST(RecurrentPlan, TheWavefrontKeepsItsWeightsOnChip) {
  expect_stack_compiles({.inputs = 128, .hidden = 256},
                        {.target = Target::h100(), .precision = Precision::kStrict});
}

TEST(RecurrentPlan, TheOtherKernelsCompileForAmpere) {
  expect_stack_compiles({.op = "GRU", .layers = 1, .hidden = 300, .head = 0},
                        {.target = Target::a100()});
}

}  // namespace
}  // namespace fuseline::cuda
