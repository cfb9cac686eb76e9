#include "backends/cuda/simple/simple_kernel.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <ranges>

#include "backends/cuda/codegen/expression.h"

namespace fuseline::cuda {

std::shared_ptr<const Kernel> configured_kernel(const std::string& entry,
                                                const std::string& declarations) {
  return std::make_shared<const Kernel>(
      Kernel{entry, absl::StrCat("#include \"backends/cuda/kernels/simple.cuh\"\n",
                                 "namespace fuseline::cuda {\n", declarations, "}\n",
                                 "#include \"backends/cuda/kernels/", entry, ".cuh\"\n")});
}

std::string declare_type(const char* name, ElementType type) {
  return absl::StrCat("using ", name, " = ", storage_type_name(type), ";\n");
}

std::string declare_flag(const char* name, bool value) {
  return absl::StrCat("constexpr bool ", name, " = ", value ? "true" : "false", ";\n");
}

std::string declare_axis_capacity(int capacity) {
  return absl::StrCat("constexpr int kAxisCapacity = ", capacity, ";\n");
}

KernelLaunch launch_of_threads(std::shared_ptr<const Kernel> kernel, std::int64_t threads,
                               std::vector<Argument> arguments) {
  constexpr int kBlock = 256;
  const std::int64_t blocks = ceil_div(threads, std::int64_t{kBlock});
  if (blocks > std::numeric_limits<int>::max()) exhausted("no GPU holds ", threads, " elements");
  return {.kernel = std::move(kernel),
          .grid = {static_cast<int>(blocks), 1, 1},
          .threads = kBlock,
          .is_dependent_launch = true,
          .arguments = std::move(arguments)};
}

KernelLaunch launch_of_rows(std::shared_ptr<const Kernel> kernel, std::int64_t rows,
                            std::int64_t length, std::vector<Argument> arguments) {
  const auto threads = static_cast<unsigned>(std::clamp<std::int64_t>(length / 4, 32, 1024));
  return {.kernel = std::move(kernel),
          .grid = {static_cast<int>(std::min<std::int64_t>(rows, 1 << 16)), 1, 1},
          .threads = static_cast<int>(std::bit_ceil(threads)),
          .is_dependent_launch = true,
          .arguments = std::move(arguments)};
}

std::int32_t lanes_for_sums(std::int64_t sums, std::int64_t terms) {
  constexpr std::int64_t kEnoughThreads = 1 << 16;
  std::int32_t lanes = 1;
  while (lanes < 32 && sums * lanes < kEnoughThreads && terms / lanes > 2) lanes *= 2;
  return lanes;
}

Extents pack_paired_axes(const std::vector<PairedAxis>& axes, int capacity) {
  std::vector<PairedAxis> merged;  // Innermost first.
  for (const PairedAxis& axis : std::views::reverse(axes)) {
    if (axis.extent == 1) continue;
    if (!merged.empty() && axis.first == merged.back().first * merged.back().extent &&
        axis.second == merged.back().second * merged.back().extent) {
      merged.back().extent *= axis.extent;
    } else {
      merged.push_back(axis);
    }
  }
  if (merged.empty()) merged.push_back({1, 0, 0});
  Extents packed = {std::ssize(merged)};
  for (const PairedAxis& axis : merged) {
    packed.insert(packed.end(), {axis.extent, axis.first, axis.second});
  }
  packed.resize(1 + 3 * capacity);
  return packed;
}

}  // namespace fuseline::cuda
