#include "tests/support/conformance.h"

#include <cstdlib>
#include <string>

#include "absl/strings/match.h"
#include "backends/device.h"

namespace fuseline {
namespace {

void skip_test(const std::string& reason) { GTEST_SKIP() << "no GPU: " << reason; }

}  // namespace

bool gpu_or_skip() {
  const std::string reason = why_no_gpu();
  if (reason.empty()) return true;
  if (gpu_is_required()) {
    ADD_FAILURE() << "FUSELINE_REQUIRE_GPU is set, but " << reason;
  } else {
    skip_test(reason);
  }
  return false;
}

Device device_of_test() {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const bool on_gpu = absl::StrContains(absl::StrCat(test.test_suite_name(), test.name()), "Gpu");
  return on_gpu ? Device::kCuda : Device::kCpu;
}

std::vector<Configuration> configurations_of_test() {
  std::vector<Configuration> all =
      device_of_test() == Device::kCuda ? gpu_configurations() : host_configurations();
  for (Configuration& one : all) one.is_for_sanitizer = is_for_sanitizer();
  return all;
}

void expect_passed(std::span<const Outcome> outcomes, std::source_location where) {
  for (const Outcome& outcome : outcomes) {
    if (outcome.verdict == Verdict::kSkipped) {
      gpu_or_skip();
      return;
    }
    if (outcome.verdict == Verdict::kPassed) continue;
    ADD_FAILURE_AT(where.file_name(), static_cast<int>(where.line()))
        << outcome.configuration << " " << name_of(outcome.verdict) << ": " << outcome.message;
  }
}

void expect_conforms(const GraphSource& source, std::vector<InputSpec> specs,
                     const CheckOptions& options, std::source_location where) {
  if (specs.empty()) specs = with_two_sizes({});
  std::vector<DataSet> data_sets;
  for (const InputSpec& spec : specs) {
    Tensors inputs = make_inputs(source, spec, data_sets.size());
    data_sets.push_back({describe_shapes(inputs), std::move(inputs), {}});
  }
  expect_passed(check_case(source, data_sets, configurations_of_test(), options), where);
}

std::filesystem::path cases_folder() {
  const char* chosen = std::getenv("FUSELINE_CASES");
  return chosen != nullptr ? chosen : FUSELINE_SOURCE_DIR "/../shared/models";
}

}  // namespace fuseline
