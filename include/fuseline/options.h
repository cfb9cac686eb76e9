#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "fuseline/tensor.h"

namespace fuseline {

enum class Precision : std::uint8_t {
  /// On a GPU, matrix operands and the values between fused stages may be rounded to TF32's 10
  /// bits, and tanh and exp may be the hardware's approximations. The CPU runs as under kStrict.
  kFast,
  /// float32 throughout. Models stored in 16 bits run in their own type under either setting.
  kStrict,
};

struct SessionOptions {
  /// Where to run. Unset takes the GPU if one is usable, and the CPU otherwise.
  std::optional<Device> device;
  Precision precision = Precision::kFast;
  /// False runs every op on its own, as imported.
  bool fusion = true;
  /// CPU threads. 0 takes one for each core, within the affinity mask, the container's CPU quota
  /// and OMP_NUM_THREADS.
  int threads = 0;
  /// The most workspace that one call may use, in bytes. 0 sets no limit.
  std::int64_t memory_limit = 0;
  /// The outputs to compute. Empty means all of them.
  std::vector<std::string> outputs;
  /// Which GPU, by its CUDA ordinal.
  int gpu_index = kDefaultGpu;
  /// For the model's random ops. Unset, each session draws other numbers.
  std::optional<std::uint64_t> seed;
};

}  // namespace fuseline
