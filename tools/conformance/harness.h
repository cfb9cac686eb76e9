// The conformance harness. A case is a graph with inputs, and perhaps with stored outputs.
//
// The graph runs unfused on the reference back end, and then in each configuration: once into new
// tensors; into guarded buffers on the device; again there with other values; and at misaligned
// addresses. The arena is filled with NaN before each call.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/specializer.h"

namespace fuseline {

struct DataSet {
  std::string name;
  Tensors inputs;  // On the host.
  // Results from outside, if any. They catch faults of import, which the reference shares.
  Tensors stored;
};

struct Configuration {
  std::string name;  // Such as "cuda fused fast".
  EngineOptions options;
  std::string skip_reason;  // Set if it cannot run here.
  // Whether each call is made only once, in buffers of exactly the size of its tensors.
  bool is_for_sanitizer = false;
};

// Named after its options, and with checked memory.
Configuration configuration_of(EngineOptions options);
// The CPU, fused and unfused; and the reference back end on the graph as optimised for the H100,
// in both precisions, and for the A100, which tests the GPU's passes without a GPU.
std::vector<Configuration> host_configurations();
// The GPU, fused and unfused, in both precisions, and fused on the general path.
std::vector<Configuration> gpu_configurations();

enum class Verdict : std::uint8_t { kPassed, kFailed, kUnsupported, kSkipped };

// "passed", "FAILED" and so on.
const char* name_of(Verdict verdict);

struct Outcome {
  std::string configuration;
  Verdict verdict = Verdict::kPassed;
  std::string message;      // Why it did not pass.
  double error = 0;         // The largest against unfused execution; see Comparison.
  double stored_error = 0;  // The largest against stored outputs.
};

// Unsupported or failed, as `error` says.
Outcome outcome_of_error(std::string configuration, const absl::Status& error);

struct CheckOptions {
  bool allow_nan = false;  // See Tolerance.
  // What gives the unfused results.
  EngineOptions baseline = {
      .backend = {.passes = {.precision = Precision::kStrict, .fusion = false}}, .reference = true};
};

// The outcome of the baseline and, if that passed, of each configuration.
std::vector<Outcome> check_case(const GraphSource& source, std::span<const DataSet> data_sets,
                                std::span<const Configuration> configurations,
                                const CheckOptions& options = {});

}  // namespace fuseline
