// Random models, fused against unfused. FUSELINE_RANDOM_COUNT sets how many,
// FUSELINE_RANDOM_FIRST the first seed, and FUSELINE_RANDOM_ONLY the one configuration to try.
#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <limits>

#include "graph/host_tensor.h"
#include "graph/print.h"
#include "tests/random/random_model.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

constexpr int kShards = 8;

int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::stoi(value) : otherwise;
}

// An ordinary call, and one with a size of 0 or 1 or with a NaN or an infinity.
std::vector<DataSet> random_data_sets(const GraphSource& source, int seed) {
  const auto data_set = [&](std::int64_t b, std::int64_t n) {
    Tensors inputs = make_inputs(source, {.sizes = {{"b", b}, {"n", n}}}, seed);
    return DataSet{describe_shapes(inputs), std::move(inputs), {}};
  };
  constexpr std::array<std::array<int, 2>, 6> kOddSizes = {
      {{1, 1}, {0, 3}, {2, 0}, {3, 1}, {2, 3}, {1, 4}}};
  const int kind = seed % kOddSizes.size();
  DataSet odd = data_set(kOddSizes.at(kind)[0], kOddSizes.at(kind)[1]);
  if (kind >= 4) {
    using Limits = std::numeric_limits<double>;
    const Tensor& x = odd.inputs.at("x0");
    set_real(x, seed % x.size(), kind == 4 ? Limits::quiet_NaN() : Limits::infinity());
    odd.name += kind == 4 ? " with a NaN" : " with an infinity";
  }
  return {data_set(1 + seed % 2, 2 + seed % 7), odd};
}

std::vector<Configuration> chosen_configurations() {
  std::vector<Configuration> all = configurations_of_test();
  if (const char* only = std::getenv("FUSELINE_RANDOM_ONLY")) {
    std::erase_if(all, [&](const Configuration& one) { return one.name != only; });
    EXPECT_EQ(all.size(), 1) << "there is no configuration '" << only << "'";
  }
  return all;
}

void expect_random_models_conform(int shard, int count) {
  const int first = setting("FUSELINE_RANDOM_FIRST", 0);
  const int end = first + setting("FUSELINE_RANDOM_COUNT", count);
  for (int seed = first + shard; seed < end; seed += kShards) {
    const GraphSource source = source_of(random_model(seed));
    SCOPED_TRACE(
        absl::StrCat("seed ", seed, end == first + 1 ? "\n" + to_string(source.import({})) : ""));
    expect_passed(check_case(source, random_data_sets(source, seed), chosen_configurations(),
                             {.allow_nan = true}));
  }
}

using RandomModels = testing::TestWithParam<int>;

TEST_P(RandomModels, Conform) { expect_random_models_conform(GetParam(), 240); }

TEST_P(RandomModels, ConformOnGpu) {
  REQUIRE_GPU();
  expect_random_models_conform(GetParam(), 24);
}

INSTANTIATE_TEST_SUITE_P(, RandomModels, testing::Range(0, kShards));

}  // namespace
}  // namespace fuseline
