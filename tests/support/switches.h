// The environment variables that change how tests run. Each is on when it is 1.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <cstdlib>
#include <string_view>

#define REQUIRE_LARGE_TESTS() \
  if (!::fuseline::large_tests_are_wanted()) GTEST_SKIP() << "FUSELINE_LARGE_TESTS is not 1"

namespace fuseline {

inline bool is_switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::string_view(value) == "1";
}

inline bool gpu_is_required() { return is_switched_on("FUSELINE_REQUIRE_GPU"); }
inline bool large_tests_are_wanted() { return is_switched_on("FUSELINE_LARGE_TESTS"); }
inline bool is_for_sanitizer() { return is_switched_on("FUSELINE_FOR_SANITIZER"); }

// `count`, or `few` for compute-sanitizer, which is slow. They must reach the same code.
inline std::int64_t as_time_allows(std::int64_t count, std::int64_t few) {
  return is_for_sanitizer() ? few : count;
}

}  // namespace fuseline
