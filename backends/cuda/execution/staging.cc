#include "backends/cuda/execution/staging.h"

#include <algorithm>
#include <utility>

namespace fuseline::cuda {
namespace {

// The bytes of a tensor that the plan can use where it lies; empty for any other.
struct UsableBytes {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  // An empty tensor's address may be null, which libraries and tensor maps refuse.
  [[nodiscard]] bool empty() const { return begin == end; }
};

UsableBytes usable_bytes(const Tensor& tensor) {
  const auto begin = reinterpret_cast<std::uintptr_t>(tensor.data());
  if (tensor.device() != Device::kCuda || begin % kValueAlignment != 0) return {};
  return {begin, begin + tensor.size_bytes()};
}

bool is_overwritten_too_soon(int input, UsableBytes read, std::span<const UsableBytes> outputs,
                             const MayShare& may_share) {
  for (int output = 0; output < std::ssize(outputs); ++output) {
    const UsableBytes written = outputs[output];
    const bool overlap = std::max(read.begin, written.begin) < std::min(read.end, written.end);
    if (overlap && (read.begin != written.begin || !may_share(input, output))) return true;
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

  std::vector<UsableBytes> written(call.outputs.size());
  std::ranges::transform(call.outputs, written.begin(), usable_bytes);
  for (int i = 0; i < std::ssize(call.inputs); ++i) {
    if (staging.inputs[i].route == Route::kPinned) continue;
    const UsableBytes read = usable_bytes(call.inputs[i]);
    if (read.empty() || is_overwritten_too_soon(i, read, written, may_share)) {
      staging.inputs[i] = append_at(staging.copied_bytes, Route::kCopied, call.inputs[i]);
    }
  }
  for (int i = 0; i < std::ssize(call.outputs); ++i) {
    if (staging.outputs[i].route != Route::kPinned && written[i].empty()) {
      staging.outputs[i] = append_at(staging.copied_bytes, Route::kCopied, call.outputs[i]);
    }
  }
  return staging;
}

}  // namespace fuseline::cuda
