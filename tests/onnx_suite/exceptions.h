// The node cases that do not pass, as shell patterns over their names without "test_". A case that
// matches must be refused, or must differ, so the lists cannot go stale.
#pragma once

#include <cstdint>
#include <vector>

namespace fuseline {

enum class SuiteRelease : std::uint8_t {
  kDebian,  // The system's libonnx-testdata: 1.12, 1.14 or 1.17.
  kNewer,   // The Python package onnx 1.24, through write_node_cases.py.
};

struct DisputedCases {
  SuiteRelease release;
  const char* pattern;
};

// In either release.
const std::vector<const char*>& refused_cases();
// Ops that ONNX defines through others. The cases that spell them out, "*_expanded*", pass.
const std::vector<const char*>& refused_function_cases();
// Their stored outputs are one draw of another generator. They are compared with the reference back
// end alone, and counted apart.
const std::vector<const char*>& random_cases();
// Cases that run, but whose stored outputs Fuseline does not give.
const std::vector<DisputedCases>& disputed_cases();

}  // namespace fuseline
