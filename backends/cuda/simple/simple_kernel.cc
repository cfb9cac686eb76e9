#include "backends/cuda/simple/simple_kernel.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <ranges>

#include "backends/cuda/codegen/expression.h"

namespace fuseline::cuda {

std::shared_ptr<const Kernel> configured_kernel(const std::string& path,
                                                const std::string& declarations,
                                                const std::string& prelude) {
  const auto include = [](const std::string& header) {
    return absl::StrCat("#include \"backends/cuda/kernels/", header, ".cuh\"\n");
  };
  return std::make_shared<const Kernel>(
      Kernel{path.substr(path.rfind('/') + 1),
             absl::StrCat(include(prelude), "namespace fuseline::cuda {\n", declarations, "}\n",
                          include(path))});
}

std::string declare_type(const char* name, ElementType type) {
  return absl::StrCat("using ", name, " = ", storage_type_name(type), ";\n");
}

std::string declare_flag(const char* name, bool value) {
  return absl::StrCat("constexpr bool ", name, " = ", value ? "true" : "false", ";\n");
}

std::string declare_number(const char* name, std::int64_t value) {
  return absl::StrCat("constexpr int ", name, " = ", value, ";\n");
}

std::string declare_axis_capacity(int capacity) {
  return declare_number("kAxisCapacity", capacity);
}

KernelLaunch launch_of_threads(std::shared_ptr<const Kernel> kernel, std::int64_t threads,
                               std::vector<Argument> arguments, int block_threads) {
  const std::int64_t blocks = ceil_div(threads, std::int64_t{block_threads});
  if (blocks > std::numeric_limits<int>::max()) exhausted("no GPU holds ", threads, " elements");
  return {.kernel = std::move(kernel),
          .grid = {static_cast<int>(blocks), 1, 1},
          .threads = block_threads,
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

std::vector<PairedAxis> merge_paired_axes(const std::vector<PairedAxis>& axes) {
  std::vector<PairedAxis> merged;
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
  return merged;
}

Extents pack_paired_axes(const std::vector<PairedAxis>& axes, int capacity) {
  const std::vector<PairedAxis> merged = merge_paired_axes(axes);
  Extents packed = {std::ssize(merged)};
  for (const PairedAxis& axis : merged) {
    packed.insert(packed.end(), {axis.extent, axis.first, axis.second});
  }
  packed.resize(1 + 3 * capacity);
  return packed;
}

}  // namespace fuseline::cuda
