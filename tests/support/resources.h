// The memory of the test's own process.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <fstream>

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

}  // namespace fuseline
