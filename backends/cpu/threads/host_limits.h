// What the machine, the container and the environment let this process use.
#pragma once

#include <cstdint>
#include <filesystem>

namespace fuseline::cpu {

// The least of the cores in this thread's affinity mask, the CPU quota of the process's control
// groups, and OMP_NUM_THREADS. `root` holds /proc and /sys.
int default_threads(const std::filesystem::path& root = "/");

// The most that the process could add to its memory before Linux ends it: the machine's memory or
// its control groups' limit, with the swap space, less what it holds.
std::int64_t memory_headroom(const std::filesystem::path& root = "/");

}  // namespace fuseline::cpu
