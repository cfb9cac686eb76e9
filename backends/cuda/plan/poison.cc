#include "backends/cuda/plan/poison.h"

#include "backends/cuda/simple/simple_kernel.h"

namespace fuseline::cuda {
namespace {

constexpr int kOutputsOfLaunch = 16;
constexpr int kPoisonThreads = 256;

// Eight bytes of poisoned elements.
std::uint64_t poison_pattern(ElementType type) {
  switch (type) {
    case ElementType::kBool:
      return 0;
    case ElementType::kInt8:
      return 0x8080'8080'8080'8080;
    case ElementType::kInt16:
      return 0x8000'8000'8000'8000;
    case ElementType::kInt32:
      return 0x8000'0000'8000'0000;
    case ElementType::kInt64:
      return 0x8000'0000'0000'0000;
    default:
      return 0xFFFF'FFFF'FFFF'FFFF;
  }
}

}  // namespace

const std::shared_ptr<const Kernel>& poison_kernel() {
  static const auto* const kernel = new std::shared_ptr(  // Static sessions may outlive it.
      configured_kernel("poison",
                        absl::StrCat("constexpr int kOutputs = ", kOutputsOfLaunch, ";\n")));
  return *kernel;
}

void add_poison_steps(const Graph& graph, const Sizes& sizes, Plan& plan) {
  const int count = static_cast<int>(graph.outputs().size());
  for (int first = 0; first < count; first += kOutputsOfLaunch) {
    const int end = std::min(first + kOutputsOfLaunch, count);
    Locations outputs;
    Extents fills;
    for (int i = first; i < end; ++i) {
      const Type& type = graph.outputs()[i]->type();
      outputs.push_back({Space::kOutput, i});
      fills.push_back(type.bytes().evaluate(sizes));
      fills.push_back(static_cast<std::int64_t>(poison_pattern(type.element)));
    }
    outputs.resize(kOutputsOfLaunch);
    fills.resize(2 * outputs.size());
    plan.steps.push_back({nullptr, KernelLaunch{.kernel = poison_kernel(),
                                                .threads = kPoisonThreads,
                                                .is_dependent_launch = true,
                                                .arguments = {AlarmRelay(), outputs, fills,
                                                              std::int32_t{end == count}}}});
  }
}

}  // namespace fuseline::cuda
