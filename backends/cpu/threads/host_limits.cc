#include "backends/cpu/threads/host_limits.h"

#include <omp.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "graph/dim.h"

namespace fuseline::cpu {
namespace {

namespace fs = std::filesystem;

// The numbers up to the first word that is none, such as "max".
std::vector<std::int64_t> leading_numbers(std::istream&& text) {
  std::vector<std::int64_t> numbers;
  for (std::int64_t number = 0; text >> number;) numbers.push_back(number);
  return numbers;
}

std::vector<std::int64_t> numbers_in(const fs::path& file) {
  return leading_numbers(std::ifstream(file));
}

// The folders of the process's control groups for `controller`, in either version, and those above
// them. A container may see only the top one.
std::vector<fs::path> control_groups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    const bool is_unified = fields[1].empty();
    if (!is_unified && std::ranges::count(controllers, controller) == 0) continue;
    folders.push_back(root / "sys/fs/cgroup" / (is_unified ? "" : controller));
    for (const fs::path& name : fs::path(fields[2]).relative_path()) {
      folders.push_back(folders.back() / name);
    }
  }
  return folders;
}

}  // namespace

int default_threads(const fs::path& root) {
  std::int64_t threads = omp_get_num_procs();
  const auto limit_to = [&](std::int64_t limit) {
    if (limit > 0) threads = std::min(threads, limit);
  };
  if (const char* setting = std::getenv("OMP_NUM_THREADS")) {
    std::ranges::for_each(leading_numbers(std::istringstream(setting)), limit_to);
  }
  for (const fs::path& group : control_groups(root, "cpu")) {
    std::vector<std::int64_t> quota_and_period;
    for (const char* file : {"cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"}) {
      std::ranges::copy(numbers_in(group / file), std::back_inserter(quota_and_period));
    }
    if (quota_and_period.size() == 2 && std::ranges::min(quota_and_period) > 0) {
      limit_to(ceil_div(quota_and_period[0], quota_and_period[1]));
    }
  }
  return static_cast<int>(threads);
}

std::int64_t memory_headroom(const fs::path& root) {
  struct sysinfo machine = {};
  sysinfo(&machine);
  auto memory = static_cast<std::int64_t>(machine.totalram * machine.mem_unit);
  for (const fs::path& group : control_groups(root, "memory")) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      for (const std::int64_t limit : numbers_in(group / file)) memory = std::min(memory, limit);
    }
  }
  // Mapped, resident, and resident but backed by a file.
  const std::vector<std::int64_t> pages = numbers_in(root / "proc/self/statm");
  const std::int64_t held = pages.size() >= 3 ? (pages[1] - pages[2]) * getpagesize() : 0;
  return memory + static_cast<std::int64_t>(machine.totalswap * machine.mem_unit) - held;
}

}  // namespace fuseline::cpu
