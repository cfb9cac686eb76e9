// What runs on the GPU for one set of sizes, as plain data. Direct launch and graph capture both
// read it, and nothing here needs a GPU or CUDA's headers.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "passes/memory_plan.h"

namespace fuseline::cuda {

// CUDA source with one `extern "C" __global__` entry point. It may include the embedded headers:
// "backends/cuda/kernels/*.cuh" and "ops/scalar_functions.h". Equal kernels compile once, so the
// source holds no run-time size and no name from the model.
struct Kernel {
  std::string entry;
  std::string source;
};

// A tiled TMA descriptor, passed as a 128-byte `__grid_constant__` parameter. Axes are innermost
// first. Reads out of bounds give zero, and writes there are dropped.
struct TensorMap {
  Location base;
  int element_bytes;
  std::vector<std::int64_t> extents;
  std::vector<std::int64_t> strides;  // In bytes, for every axis but the innermost.
  std::vector<int> box;
  int swizzle_bytes = 0;  // 0, 32, 64 or 128.
};

// One kernel parameter. A Location arrives as a pointer.
using Argument = std::variant<Location, std::int32_t, std::int64_t, float, TensorMap>;

struct KernelLaunch {
  std::shared_ptr<const Kernel> kernel;
  std::array<int, 3> grid = {1, 1, 1};
  int threads = 1;
  int cluster = 1;  // Blocks along x.
  int shared_bytes = 0;
  // Programmatic dependent launch: the kernel may start before the step ahead of it has finished,
  // and waits for it (griddepcontrol.wait) before it touches anything but constants.
  bool starts_early = false;
  std::vector<Argument> arguments;
};

struct MemoryFill {
  Location to;
  std::int64_t bytes;
  std::uint8_t value = 0;
};

using Action = std::variant<KernelLaunch, MemoryFill, MemoryCopy>;

struct Step {
  const Node* node;  // Null for a final copy.
  Action action;
};

struct Plan {
  std::vector<Step> steps;
  MemoryPlan memory;
};

}  // namespace fuseline::cuda
