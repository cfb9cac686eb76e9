// Looking at what the CUDA back end would run, without a GPU.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "backends/cuda/backend.h"
#include "backends/cuda/driver/compiler.h"
#include "backends/cuda/plan/program.h"
#include "backends/device.h"

namespace fuseline {

namespace cuda {

// Each distinct kernel that an executable of `graph` may launch.
inline std::vector<std::shared_ptr<const Kernel>> kernels_of(const Graph& graph,
                                                             const PassOptions& options) {
  std::vector<Tensor> constants;
  return Program(graph, {options, constants}).kernels();
}

}  // namespace cuda

// The steps of `graph`, optimised for an A100, each as "action detail".
inline std::vector<std::string> planned_steps(const Graph& graph, const Sizes& sizes = {},
                                              Precision precision = Precision::kFast) {
  const BackendOptions options = {.passes = {.target = Target::a100(), .precision = precision}};
  const auto optimised = std::make_shared<Graph>(graph.clone());
  optimize(*optimised, options.passes);
  const auto executable = cuda::make_executable(optimised, options);
  std::vector<std::string> steps;
  for (const PlanSummary::Step& step : executable->describe(sizes).steps) {
    steps.push_back(step.action + " " + step.detail);
  }
  return steps;
}

inline void expect_kernels_compile(const Graph& graph) {
  for (const Target& target : {Target::a100(), Target::h100()}) {
    for (const auto& kernel : cuda::kernels_of(graph, {.target = target})) {
      EXPECT_EQ(cuda::compile(*kernel, target).spilled_bytes(), 0) << kernel->source;
    }
  }
}

}  // namespace fuseline
