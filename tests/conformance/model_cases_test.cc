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

void expect_case_conforms(const std::filesystem::path& folder) {
  const Model model = value_or_throw(Model::load(folder / kCaseModel));
  expect_passed(
      check_case(source_of(model), read_data_sets(folder, model), configurations_of_test()));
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
