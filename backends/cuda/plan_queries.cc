#include "backends/cuda/plan_queries.h"

#include <type_traits>

namespace fuseline::cuda {
namespace {

// It names every kind of argument, so that a new one with a location cannot be overlooked.
struct BufferCollector {
  Locations& buffers;

  void operator()(const Location& location) const {
    if (location.space != Space::kInput && location.space != Space::kOutput) return;
    const Location start = {location.space, location.index};
    if (std::ranges::find(buffers, start) == buffers.end()) buffers.push_back(start);
  }
  void operator()(const Locations& locations) const { std::ranges::for_each(locations, *this); }
  void operator()(const TensorMap& map) const { (*this)(map.base); }
  void operator()(const Extents& /*values*/) const {}
  void operator()(const Alarm& /*alarm*/) const {}
  template <class Plain>
    requires std::is_arithmetic_v<Plain> || std::is_empty_v<Plain>
  void operator()(Plain /*value*/) const {}
};

std::size_t argument_bytes(const Argument& argument) {
  constexpr std::size_t kSmallAllocations = 128;
  if (const auto* values = std::get_if<Extents>(&argument)) {
    return sizeof(Argument) + values->capacity() * sizeof(std::int64_t);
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

void add_buffers_of(const Action& action, Locations& buffers) {
  const BufferCollector collect = {buffers};
  if (const auto* launch = std::get_if<KernelLaunch>(&action)) {
    for (const Argument& argument : launch->arguments) std::visit(collect, argument);
  } else if (const auto* copy = std::get_if<MemoryCopy>(&action)) {
    collect(copy->from);
    collect(copy->to);
  } else {
    collect(std::get<MemoryFill>(action).to);
  }
}

std::size_t footprint_bytes(const Plan& plan) {
  constexpr std::size_t kCommandBytes = 256;
  constexpr std::size_t kLibraryCommandBytes = 1024;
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
    }
  });
  return bytes;
}

}  // namespace fuseline::cuda
