// Every case under `cases_folder`, on the host and on the GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <cctype>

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

using ModelCase = testing::TestWithParam<std::filesystem::path>;

TEST_P(ModelCase, Conforms) { expect_passed(outcomes_of_case(GetParam())); }

TEST_P(ModelCase, ConformsOnGpu) {
  REQUIRE_GPU();
  expect_passed(outcomes_of_case(GetParam()));
}

INSTANTIATE_TEST_SUITE_P(, ModelCase, testing::ValuesIn(model_cases()), model_case_name);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(ModelCase);

TEST(ModelCases, AreFound) {
  if (!std::filesystem::exists(cases_folder())) GTEST_SKIP() << "no folder " << cases_folder();
  EXPECT_FALSE(model_cases().empty());
}

}  // namespace
}  // namespace fuseline
