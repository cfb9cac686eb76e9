// Looking at what the CUDA back end would run, without a GPU.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <string_view>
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

// A card of each architecture that the kernels are written for.
inline std::vector<Target> each_architecture() {
  return {Target::a100(),
          Target::a10(),
          Target::gpu("NVIDIA L40S", 89, 142, Target::kLeastSharedMemoryBytes),
          Target::h100(),
          Target::gpu("NVIDIA B200", 100, 148, 227 << 10),
          Target::gpu("NVIDIA GeForce RTX 5090", 120, 170, Target::kLeastSharedMemoryBytes)};
}

inline void expect_no_spills(const cuda::Kernel& kernel, const Target& target) {
  const cuda::CompiledKernel compiled = cuda::compile(kernel, target);
  EXPECT_EQ(compiled.spilled_bytes(), 0) << target.name << "\n" << kernel.source;
  EXPECT_EQ(compiled.log.find("warning"), std::string::npos) << compiled.log;
}

// Compiles the kernels of `graph` that have this entry point, or else all. There must be one.
inline void expect_no_spills(const Graph& graph, const Target& target,
                             std::string_view entry = "") {
  auto kernels = cuda::kernels_of(graph, {.target = target});
  std::erase_if(kernels, [&](const auto& one) { return !entry.empty() && one->entry != entry; });
  EXPECT_FALSE(kernels.empty());
  for (const auto& kernel : kernels) expect_no_spills(*kernel, target);
}

inline void expect_kernels_compile(const Graph& graph) {
  for (const Target& target : each_architecture()) expect_no_spills(graph, target);
}

}  // namespace fuseline
