// The memory of the test's own process.
#pragma once

#include <malloc.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>
#include <string>

namespace fuseline {

// A sanitizer's allocator holds on to freed memory, and adds its own to every byte.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define FUSELINE_SANITIZED
constexpr bool kIsSanitized = true;
#else
constexpr bool kIsSanitized = false;
#endif

struct ProcessMemory {
  std::int64_t mapped_bytes;
  std::int64_t resident_bytes;
};

inline ProcessMemory process_memory() {
  std::int64_t mapped = 0;
  std::int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return {mapped * getpagesize(), resident * getpagesize()};
}

// The most that the resident memory has grown at any moment while `work` ran.
template <class Work>
std::int64_t peak_growth_of(Work work) {
  malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << "5";  // Resets the peak.
  const std::int64_t before = process_memory().resident_bytes;
  work();
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  std::int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024 - before;
}

}  // namespace fuseline
