// How a call's tensors reach a plan, which needs them on the device, aligned and apart. Plain data.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "backends/executable.h"

namespace fuseline::cuda {

// The page-locked buffer that small host tensors go through.
constexpr std::int64_t kPinnedBytes = std::int64_t{512} << 10;
constexpr std::int64_t kStagingAlignment = 256;

enum class Route : std::uint8_t {
  kDirect,  // The plan uses the caller's buffer.
  kPinned,  // Through the page-locked buffer, in one transfer that is part of the graph.
  kCopied,  // By a copy of its own, outside the graph.
};

struct Placement {
  Route route = Route::kDirect;
  std::int64_t offset = 0;  // In the page-locked buffer and its mirror, or in the staging area.
};

// The page-locked buffer holds inputs and then outputs. The staging area holds the copied tensors.
struct Staging {
  std::vector<Placement> inputs;
  std::vector<Placement> outputs;
  std::int64_t pinned_inputs_end = 0;
  std::int64_t pinned_outputs_end = 0;
  std::int64_t copied_bytes = 0;
  bool uses_host = false;
};

// Whether the plan stays right when the output is the very buffer of the input.
using MayShare = std::function<bool(int input, int output)>;

Staging plan_staging(const Call& call, const MayShare& may_share);

}  // namespace fuseline::cuda
