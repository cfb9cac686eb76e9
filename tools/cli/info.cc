#include <iostream>

#include "backends/cuda/backend.h"
#include "backends/device.h"
#include "tools/cli/commands.h"
#include "tools/dump/dump.h"

namespace fuseline::cli {
namespace {

std::string describe_gpu() {
  if (const std::string reason = why_no_gpu(); !reason.empty()) return "not used: " + reason;
  const Target gpu = find_target(Device::kCuda);
  return absl::StrCat(gpu.name, ", sm_", gpu.compute_capability, ", ", gpu.processors,
                      " multiprocessors, ", gpu.has_warpgroup_mma ? "wgmma" : "mma.sync",
                      " kernels");
}

}  // namespace

void info_command() {
  std::vector<std::vector<std::string>> rows = {
      {"version", FUSELINE_VERSION},
      {"default device",
       describe_target(find_target(why_no_gpu().empty() ? Device::kCuda : Device::kCpu))},
      {"CPU threads", absl::StrCat(find_target(Device::kCpu).processors)},
      {"GPU", describe_gpu()}};
  for (const auto& [name, state] : cuda::describe_environment()) rows.push_back({name, state});
  std::cout << format_table(rows);
}

}  // namespace fuseline::cli
