#include "backends/cuda/plan/queries.h"

#include <type_traits>

namespace fuseline::cuda {
namespace {

// It names every kind of action and argument, so that a new one cannot be overlooked.
struct LocationWalk {
  absl::FunctionRef<void(const Location&)> visit;

  void operator()(const Location& location) const { visit(location); }
  void operator()(const Locations& locations) const { std::ranges::for_each(locations, visit); }
  void operator()(const TensorMap& map) const { visit(map.base); }
  void operator()(const TensorMaps& maps) const { std::ranges::for_each(maps, *this); }
  void operator()(const Extents& /*values*/) const {}
  void operator()(const Alarm& /*alarm*/) const {}
  template <class Plain>
    requires std::is_arithmetic_v<Plain> || std::is_empty_v<Plain>
  void operator()(Plain /*value*/) const {}

  void operator()(const KernelLaunch& launch) const {
    for (const Argument& argument : launch.arguments) std::visit(*this, argument);
  }
  void operator()(const MemoryFill& fill) const { visit(fill.to); }
  void operator()(const MemoryCopy& copy) const { (*this)(Locations{copy.from, copy.to}); }
  void operator()(const Matmul& p) const {
    (*this)(Locations{p.lhs.data, p.rhs.data, p.result.data, p.workspace});
    if (p.bias) visit(*p.bias);
  }
  void operator()(const LibraryConvolution& c) const {
    (*this)(Locations{c.input, c.weights, c.result, c.workspace});
  }
  void operator()(const LibraryAttention& a) const {
    (*this)(Locations{a.query.data, a.key.data, a.value.data, a.result.data, a.workspace});
  }
  void operator()(const HostBranch& branch) const { visit(branch.condition); }
  void operator()(const HostLoop& loop) const {
    (*this)(Locations{loop.limit, loop.go, loop.trip});
    std::ranges::for_each(loop.rows, *this);
  }
};

std::size_t argument_bytes(const Argument& argument) {
  constexpr std::size_t kSmallAllocations = 128;
  if (const auto* values = std::get_if<Extents>(&argument)) {
    return sizeof(Argument) + values->capacity() * sizeof(std::int64_t);
  }
  if (const auto* maps = std::get_if<TensorMaps>(&argument)) {
    return sizeof(Argument) + maps->capacity() * (sizeof(TensorMap) + kSmallAllocations);
  }
  return sizeof(Argument) + (std::holds_alternative<TensorMap>(argument) ? kSmallAllocations : 0);
}

}  // namespace

void for_each_step(std::span<const Step> steps, absl::FunctionRef<void(const Step&)> visit) {
  for (const Step& step : steps) {
    visit(step);
    if (const auto* branch = std::get_if<HostBranch>(&step.action)) {
      for_each_step(branch->if_true, visit);
      for_each_step(branch->if_false, visit);
    } else if (const auto* loop = std::get_if<HostLoop>(&step.action)) {
      for_each_step(loop->body, visit);
    }
  }
}

void for_each_location(const Action& action, absl::FunctionRef<void(const Location&)> visit) {
  std::visit(LocationWalk{visit}, action);
}

std::size_t footprint_bytes(const Plan& plan) {
  constexpr std::size_t kCommandBytes = 512;
  constexpr std::size_t kLibraryCommandBytes = 1024;
  constexpr std::size_t kCudnnKernelBytes = 128 << 10;  // Equal layers share one.
  bool loads_cudnn_kernel = false;
  const MemoryPlan& memory = plan.memory;
  std::size_t bytes =
      (memory.values.capacity() + memory.scratch.capacity()) * (sizeof(void*) + sizeof(Location)) +
      memory.slices.capacity() * sizeof(ArenaSlice);
  for_each_step(plan.steps, [&](const Step& step) {
    bytes += sizeof(Step) + kCommandBytes;
    if (const auto* launch = std::get_if<KernelLaunch>(&step.action)) {
      for (const Argument& argument : launch->arguments) bytes += argument_bytes(argument);
    } else {
      bytes += kLibraryCommandBytes;
      loads_cudnn_kernel |= std::holds_alternative<LibraryAttention>(step.action);
    }
  });
  return bytes + (loads_cudnn_kernel ? kCudnnKernelBytes : 0);
}

}  // namespace fuseline::cuda
