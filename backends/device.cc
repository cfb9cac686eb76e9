#include "backends/device.h"

#include <cstdlib>
#include <string_view>
#include <utility>

#include "backends/reference/backend.h"
#include "graph/host_tensor.h"
#include "graph/interpret.h"

#ifdef FUSELINE_HAS_CPU
#include "backends/cpu/backend.h"
#endif

namespace fuseline {
namespace {

[[noreturn]] void throw_no_gpu() {
  throw Error(absl::StatusCode::kUnavailable, "no usable GPU: " + why_no_gpu());
}

}  // namespace

std::string why_no_gpu() { return "this build of Fuseline has no CUDA back end"; }

Target find_target(std::optional<Device> wanted, int threads) {
  if (threads < 0) invalid("the number of threads must be 0 or more, not ", threads);
  if (wanted == Device::kCuda) throw_no_gpu();
#ifdef FUSELINE_HAS_CPU
  return cpu::host_target(threads);
#else
  return {};
#endif
}

std::unique_ptr<Executable> make_executable(std::shared_ptr<const Graph> graph,
                                            const BackendOptions& options) {
  if (options.passes.target.device == Device::kCuda) throw_no_gpu();
#ifdef FUSELINE_HAS_CPU
  return cpu::make_executable(std::move(graph), options);
#else
  return reference::make_executable(std::move(graph));
#endif
}

Tensor allocate_tensor(ElementType type, Extents shape, Device device) {
  if (device == Device::kCuda) throw_no_gpu();
  return host_tensor(type, std::move(shape));
}

void copy_tensor(const Tensor& from, const Tensor& to, Stream /*stream*/) {
  if (from.device() == Device::kCuda || to.device() == Device::kCuda) throw_no_gpu();
  copy_tensors({&from, 1}, {&to, 1});
}

Tensor copy_of(const Tensor& tensor, Device device, Stream stream) {
  Tensor copy = allocate_tensor(tensor.type(), tensor.shape(), device);
  if (tensor.data() == nullptr && tensor.size() > 0) invalid("the tensor's data is null");
  copy_tensor(tensor, copy, stream);
  return copy;
}

absl::StatusOr<Tensor> Tensor::allocate(ElementType type, std::vector<std::int64_t> shape,
                                        Device device) {
  return guarded(
      [&]() -> absl::StatusOr<Tensor> { return allocate_tensor(type, std::move(shape), device); });
}

absl::StatusOr<Tensor> Tensor::copy_to(Device device) const {
  return guarded([&]() -> absl::StatusOr<Tensor> { return copy_of(*this, device); });
}

}  // namespace fuseline
