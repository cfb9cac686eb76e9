#include "backends/cuda/runtime/staging.h"

#include <algorithm>
#include <utility>

namespace fuseline::cuda {
namespace {

std::uintptr_t start_of(const Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.data());
}

// An empty tensor's address may be null, which libraries and tensor maps refuse.
bool is_usable_as_given(const Tensor& tensor) {
  return tensor.device() == Device::kCuda && start_of(tensor) % kValueAlignment == 0 &&
         tensor.size() > 0;
}

bool is_overwritten_too_soon(const Call& call, int input, const MayShare& may_share) {
  const Tensor& read = call.inputs[input];
  for (int output = 0; output < std::ssize(call.outputs); ++output) {
    const Tensor& written = call.outputs[output];
    const bool overlap = is_usable_as_given(written) &&
                         start_of(read) < start_of(written) + written.size_bytes() &&
                         start_of(written) < start_of(read) + read.size_bytes();
    if (overlap && (read.data() != written.data() || !may_share(input, output))) return true;
  }
  return false;
}

Placement append_at(std::int64_t& end, Route route, const Tensor& tensor) {
  return {route, std::exchange(end, end + round_up(tensor.size_bytes(), kStagingAlignment))};
}

bool is_on_host(const Tensor& tensor) {
  return tensor.device() == Device::kCpu && tensor.size() > 0;
}

// Pins the host tensors that fit in half of the buffer, from `end` on.
std::vector<Placement> pin_small_tensors(std::span<const Tensor> tensors, std::int64_t& end) {
  const std::int64_t limit = end + kPinnedBytes / 2;
  std::vector<Placement> placements(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (is_on_host(tensors[i]) && end + tensors[i].size_bytes() <= limit) {
      placements[i] = append_at(end, Route::kPinned, tensors[i]);
    }
  }
  return placements;
}

}  // namespace

Staging plan_staging(const Call& call, const MayShare& may_share) {
  Staging staging;
  staging.uses_host =
      std::ranges::any_of(call.inputs, is_on_host) || std::ranges::any_of(call.outputs, is_on_host);
  staging.inputs = pin_small_tensors(call.inputs, staging.pinned_inputs_end);
  staging.pinned_outputs_end = staging.pinned_inputs_end;
  staging.outputs = pin_small_tensors(call.outputs, staging.pinned_outputs_end);

  for (int i = 0; i < std::ssize(call.inputs); ++i) {
    if (staging.inputs[i].route == Route::kPinned) continue;
    if (!is_usable_as_given(call.inputs[i]) || is_overwritten_too_soon(call, i, may_share)) {
      staging.inputs[i] = append_at(staging.copied_bytes, Route::kCopied, call.inputs[i]);
    }
  }
  for (int i = 0; i < std::ssize(call.outputs); ++i) {
    if (staging.outputs[i].route != Route::kPinned && !is_usable_as_given(call.outputs[i])) {
      staging.outputs[i] = append_at(staging.copied_bytes, Route::kCopied, call.outputs[i]);
    }
  }
  return staging;
}

}  // namespace fuseline::cuda
