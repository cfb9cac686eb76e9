#include "tools/cli/timing.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "backends/cuda/backend.h"
#include "backends/device.h"

namespace fuseline::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kWarmUpCalls = 3;
constexpr std::size_t kFewestCalls = 5;
// More would only heat a GPU until it lowers its clock.
constexpr std::size_t kMostCalls = 200;

double now_us() {
  return std::chrono::duration<double, std::micro>(Clock::now().time_since_epoch()).count();
}

}  // namespace

Tensors copies_on(Device device, Tensors tensors) {
  for (auto& [name, tensor] : tensors) {
    if (tensor.device() != device) tensor = copy_of(tensor, device);
  }
  return tensors;
}

Span span_of(const std::function<void()>& work) {
  const double start = now_us();
  work();
  return {start, now_us() - start};
}

double median_of(std::vector<Span> spans) {
  std::ranges::sort(spans, {}, &Span::us);
  return spans.at(spans.size() / 2).us;
}

std::vector<Span> time_calls(const std::function<void()>& call, Device device, double seconds) {
  const auto time_call = [&] {
    return device == Device::kCuda ? Span{now_us(), cuda::time_between_events(call)}
                                   : span_of(call);
  };
  for (int i = 0; i < kWarmUpCalls; ++i) time_call();
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  std::vector<Span> times;
  while (times.size() < kFewestCalls || (times.size() < kMostCalls && Clock::now() < deadline)) {
    times.push_back(time_call());
  }
  return times;
}

Timing time_session(const Session& session, const Tensors& inputs, Device home, double seconds) {
  const Tensors resident = copies_on(home, inputs);
  Timing timing;
  Tensors outputs;
  timing.first = span_of([&] { outputs = value_or_throw(session.run(resident)); });
  // New buffers, so that what is returned can only be the work of the timed calls.
  for (auto& [name, tensor] : outputs) {
    tensor = allocate_tensor(tensor.type(), tensor.shape(), home);
  }

  const std::function<void()> call = [&] {
    const absl::Status status = session.run(resident, outputs);
    if (!status.ok()) throw Error(status.code(), std::string(status.message()));
  };
  timing.calls = time_calls(call, home, seconds);
  timing.outputs = std::move(outputs);
  return timing;
}

}  // namespace fuseline::cli
