#include "backends/device.h"

#include <atomic>
#include <cstdlib>
#include <iostream>
#include <string_view>
#include <utility>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/cuda/execution/key_upload.h"
#include "backends/keyed_executable.h"
#include "graph/fork.h"
#include "graph/host_tensor.h"
#include "graph/interpret.h"
#include "ops/control_flow.h"

namespace fuseline {
namespace {

bool general_path_is_forced() {
  const char* value = std::getenv("FUSELINE_CUDA_GENERAL");
  return value != nullptr && std::string_view(value) == "1";
}

// The branches of an If and the body of a Loop are graphs like any other.
void optimize_regions(Graph& graph, const Pipeline& pipeline, PassContext& context) {
  const auto optimized = [&](const Graph& region) {
    const auto copy = std::make_shared<Graph>(region.clone());
    optimize_regions(*copy, pipeline, context);
    run_passes(pipeline.passes, *copy, context);
    for (const Dim& size : copy->assumptions()) graph.assume_nonnegative(size);
    return copy;
  };
  for (const Node* node : std::vector(graph.nodes())) {
    std::optional<Op> op;
    if (const auto* branch = node->as<If>()) {
      op = If{optimized(*branch->then_branch), optimized(*branch->else_branch)};
    } else if (const auto* loop = node->as<Loop>()) {
      op = Loop{optimized(*loop->body), loop->carried, loop->trips};
    }
    if (!op) continue;
    const Node* copy = graph.add(*op, node->operands(), node->name());
    for (Value* result : node->results()) graph.replace_uses(result, copy->result(result->index()));
  }
}

}  // namespace

std::string why_no_gpu(int index) { return std::string(cuda::probe(index).status().message()); }

Target find_target(std::optional<Device> wanted, int threads, int gpu_index) {
  // OpenMP ends the process if it cannot start a thread.
  constexpr int kMostThreads = 1024;
  if (threads < 0 || threads > kMostThreads) {
    invalid("the number of threads must be from 0 to ", kMostThreads, ", not ", threads);
  }
  if (wanted != Device::kCpu) {
    const ForkGuard guard;  // The first probe opens the driver, under a lock.
    absl::StatusOr<Target> gpu = cuda::probe(gpu_index);
    if (gpu.ok()) return general_path_is_forced() ? gpu->general() : *std::move(gpu);
    const std::string cause(gpu.status().message());
    if (wanted) throw Error(absl::StatusCode::kUnavailable, "no usable GPU: " + cause);
    static std::atomic_flag has_told;
    if (cuda::has_gpu() && !has_told.test_and_set()) {
      std::cerr << "fuseline: running on the CPU, since " + cause + "\n";
    }
  }
  return cpu::host_target(threads);
}

std::vector<Remark> optimize(Graph& graph, const PassOptions& options) {
  Pipeline pipeline =
      options.target.device == Device::kCuda ? cuda::pipeline(options) : cpu::pipeline();
  if (!options.fusion) pipeline.passes.clear();
  PassContext context = {pipeline.capabilities, options.precision, options.slicing};
  if (options.fusion) optimize_regions(graph, pipeline, context);
  run_passes(pipeline.passes, graph, context);
  return std::move(context.remarks);
}

std::unique_ptr<Executable> make_executable(std::shared_ptr<const Graph> graph,
                                            const BackendOptions& options) {
  const Target& target = options.passes.target;
  const bool is_gpu = target.device == Device::kCuda;
  const auto make = [&](std::shared_ptr<const Graph> keyed) {
    return (is_gpu ? cuda::make_executable : cpu::make_executable)(std::move(keyed), options);
  };
  return with_random_keys(
      std::move(graph), make, options.random_keys,
      is_gpu ? cuda::make_key_upload(options.random_keys, target.index) : KeyUpload());
}

Tensor allocate_tensor(ElementType type, Extents shape, DeviceId device) {
  if (device.type == Device::kCpu) return host_tensor(type, std::move(shape));
  const Dim bytes = Dim(element_count(shape)) * size_of(type);
  const std::shared_ptr<void> memory = cuda::allocate(bytes.constant(), device.index);
  return Tensor::borrow(type, std::move(shape), memory.get(), device.type, memory);
}

std::shared_ptr<void> allocate_for_transfers(std::int64_t bytes, DeviceId device) {
  if (device.type == Device::kCuda) return cuda::allocate_page_locked(bytes, device.index);
  const auto owner = std::make_shared<Tensor>(host_tensor(ElementType::kUInt8, {bytes}));
  return {owner, owner->data()};
}

void synchronize(DeviceId device, Stream stream) {
  if (device.type == Device::kCuda) cuda::synchronize(stream, device.index);
}

void copy_tensor(const Tensor& from, const Tensor& to, Stream stream) {
  if (from.device() == Device::kCpu && to.device() == Device::kCpu) {
    copy_tensors({&from, 1}, {&to, 1});
  } else if (to.size() > 0) {
    cuda::copy(from.data(), to.data(), to.size_bytes(), stream);
  }
}

Tensor copy_of(const Tensor& tensor, DeviceId device, Stream stream) {
  Tensor copy = allocate_tensor(tensor.type(), tensor.shape(), device);
  if (tensor.data() == nullptr && tensor.size() > 0) invalid("the tensor's data is null");
  copy_tensor(tensor, copy, stream);
  return copy;
}

absl::StatusOr<Tensor> Tensor::allocate(ElementType type, std::vector<std::int64_t> shape,
                                        Device device, int gpu_index) {
  return guarded([&]() -> absl::StatusOr<Tensor> {
    return allocate_tensor(type, std::move(shape), {device, gpu_index});
  });
}

absl::StatusOr<Tensor> Tensor::copy_to(Device device, int gpu_index) const {
  return guarded([&]() -> absl::StatusOr<Tensor> { return copy_of(*this, {device, gpu_index}); });
}

}  // namespace fuseline
