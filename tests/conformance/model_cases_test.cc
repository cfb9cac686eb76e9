// Every case under `cases_folder`, on the host and on the GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <cctype>
#include <regex>

#include "absl/strings/str_split.h"
#include "tests/support/conformance.h"
#include "tools/conformance/case_folder.h"

namespace fuseline {
namespace {

std::vector<std::filesystem::path> model_cases() {
  if (!std::filesystem::is_directory(cases_folder())) return {};
  return find_cases(cases_folder());
}

std::string model_case_name(const testing::TestParamInfo<std::filesystem::path>& info) {
  std::string name = info.param.lexically_relative(cases_folder());
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return name;
}

// Whether each reason in a refusal is something that Fuseline has never had. Any other refusal
// fails its test, so that a case which runs cannot slip into being skipped. Closing a gap deletes
// its line here.
bool names_only_known_gaps(const std::string& refusal) {
  static const std::regex kKnownGap(
      "unsupported op (Compress|NonMaxSuppression|NonZero|Unique)$|"
      "must be known in advance depends on the data in input|"
      "it must be unrolled, but runs more than");
  const std::vector<std::string> reasons = absl::StrSplit(refusal, "; ");
  return std::ranges::all_of(
      reasons, [](const std::string& reason) { return std::regex_search(reason, kKnownGap); });
}

// This case's outputs are x * a + (b - mean * a) in float32, which is 3e-4 from the float64 result
// and so past the tolerance itself. It is compared with the reference back end alone.
bool has_inexact_outputs(const std::filesystem::path& folder) {
  return folder.filename() == "batchnorm_fold_large_mean";
}

std::vector<Outcome> outcomes_of_case(const std::filesystem::path& folder) {
  const absl::StatusOr<Model> model = Model::load(folder / kCaseModel);
  if (!model.ok()) return {outcome_of_error("load", model.status())};
  std::vector<DataSet> data_sets = read_data_sets(folder, *model);
  if (has_inexact_outputs(folder)) {
    for (DataSet& data_set : data_sets) data_set.stored.clear();
  }
  return check_case(source_of(*model), data_sets, configurations_of_test());
}

// Only the first outcome can be a gap: past it the model has been imported, and has run.
void expect_case_conforms(const std::filesystem::path& folder) {
  const std::vector<Outcome> outcomes = outcomes_of_case(folder);
  const Outcome& first = outcomes.front();
  if (first.verdict == Verdict::kUnsupported && names_only_known_gaps(first.message)) {
    GTEST_SKIP() << first.message;
  }
  expect_passed(outcomes);
}

using ModelCase = testing::TestWithParam<std::filesystem::path>;

TEST_P(ModelCase, Conforms) { expect_case_conforms(GetParam()); }

TEST_P(ModelCase, ConformsOnGpu) {
  REQUIRE_GPU();
  expect_case_conforms(GetParam());
}

INSTANTIATE_TEST_SUITE_P(, ModelCase, testing::ValuesIn(model_cases()), model_case_name);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(ModelCase);

TEST(ModelCases, AreFound) {
  if (!std::filesystem::exists(cases_folder())) GTEST_SKIP() << "no folder " << cases_folder();
  EXPECT_FALSE(model_cases().empty());
}

}  // namespace
}  // namespace fuseline
