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
#include "tests/support/live_weights.h"

namespace fuseline {
namespace {

constexpr int kShards = 8;

int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::stoi(value) : otherwise;
}

DataSet data_set_of(const GraphSource& source, int seed, std::int64_t b, std::int64_t n) {
  Tensors inputs = make_inputs(source, {.sizes = {{"b", b}, {"n", n}}}, seed);
  return {describe_shapes(inputs), std::move(inputs), {}};
}

// Each seed has one of six kinds of odd call. The last two have a NaN or an infinity.
constexpr int kOddKinds = 6;
bool is_spoiled(int seed) { return seed % kOddKinds >= 4; }

DataSet spoiled(DataSet data_set, int seed, std::int64_t place) {
  using Limits = std::numeric_limits<double>;
  const bool is_nan = seed % 2 == 0;
  const Tensor& x = data_set.inputs.at("x0");
  set_real(x, place % x.size(), is_nan ? Limits::quiet_NaN() : Limits::infinity());
  data_set.name += is_nan ? " with a NaN" : " with an infinity";
  return data_set;
}

// An ordinary call, and one with a size of 0 or 1 or that is spoiled.
std::vector<DataSet> small_data_sets(const GraphSource& source, int seed, bool spoils) {
  constexpr std::array<std::array<int, 2>, kOddKinds> kOddSizes = {
      {{1, 1}, {0, 3}, {2, 0}, {3, 1}, {2, 3}, {1, 4}}};
  const auto [b, n] = kOddSizes.at(seed % kOddKinds);
  const DataSet odd = data_set_of(source, seed, b, n);
  return {data_set_of(source, seed, 1 + seed % 2, 2 + seed % 7),
          spoils ? spoiled(odd, seed, seed) : odd};
}

// A call that takes several tiles and blocks, and the libraries' products and convolutions. For
// some seeds, the same again spoiled.
std::vector<DataSet> large_data_sets(const GraphSource& source, int seed, bool spoils) {
  constexpr std::int64_t kMostRows = 1500;  // The reference back end is slow.
  std::int64_t b = 1 + seed % 37;
  std::int64_t n = 9 + seed % 601;
  const auto rows = [&] {
    const Extents shape = input_shapes(source, {.sizes = {{"b", b}, {"n", n}}}).at("x0");
    return element_count(shape) / shape.back();
  };
  while (rows() > kMostRows) {
    std::int64_t& shrinking = n > 12 * b ? n : b;
    shrinking = shrinking * 7 / 8;
  }
  std::vector<DataSet> all = {data_set_of(source, seed, b, n)};
  if (spoils) {
    all.push_back(spoiled(data_set_of(source, seed, b, n), seed, std::int64_t{seed} * 7919));
  }
  return all;
}

void make_weights_live(GraphSource& source, std::vector<DataSet>& data_sets,
                       const WeightStorage& storage) {
  const LiveGraph live(source.import({}), storage);
  source = source_of(live.graph);
  for (DataSet& data_set : data_sets) data_set.inputs = live.with_weights(data_set.inputs);
}

std::vector<Configuration> chosen_configurations() {
  std::vector<Configuration> all = configurations_of_test();
  if (const char* only = std::getenv("FUSELINE_RANDOM_ONLY")) {
    std::erase_if(all, [&](const Configuration& one) { return one.name != only; });
    EXPECT_EQ(all.size(), 1) << "there is no configuration '" << only << "'";
  }
  return all;
}

enum class Family : std::uint8_t { kMixed, kAttention };

void expect_random_models_conform(Family family, ModelScale scale, int shard, int count) {
  const int first = setting("FUSELINE_RANDOM_FIRST", 0);
  const int end = first + setting("FUSELINE_RANDOM_COUNT", count);
  for (int seed = first + shard; seed < end; seed += kShards) {
    const auto [model, is_causal] = family == Family::kAttention
                                        ? random_attention_model(seed, scale)
                                        : AttentionModel{random_model(seed, scale), false};
    GraphSource source = source_of(model);
    SCOPED_TRACE(
        absl::StrCat("seed ", seed, end == first + 1 ? "\n" + to_string(source.import({})) : ""));
    const auto data_sets_of = scale == ModelScale::kSmall ? small_data_sets : large_data_sets;
    std::vector<DataSet> data_sets = data_sets_of(source, seed, is_spoiled(seed) && !is_causal);
    if (seed % 5 < 2) make_weights_live(source, data_sets, {.as_torch = seed % 5 == 0});
    expect_passed(check_case(source, data_sets, chosen_configurations(), {.allow_nan = true}));
  }
}

using RandomModels = testing::TestWithParam<int>;

TEST_P(RandomModels, SmallConform) {
  expect_random_models_conform(Family::kMixed, ModelScale::kSmall, GetParam(), 240);
}

TEST_P(RandomModels, LargeConform) {
  expect_random_models_conform(Family::kMixed, ModelScale::kLarge, GetParam(), 16);
}

TEST_P(RandomModels, SmallConformOnGpu) {
  REQUIRE_GPU();
  expect_random_models_conform(Family::kMixed, ModelScale::kSmall, GetParam(), 24);
}

TEST_P(RandomModels, LargeConformOnGpu) {
  REQUIRE_GPU();
  expect_random_models_conform(Family::kMixed, ModelScale::kLarge, GetParam(), 16);
}

TEST_P(RandomModels, AttentionConforms) {
  expect_random_models_conform(Family::kAttention, ModelScale::kSmall, GetParam(), 160);
  expect_random_models_conform(Family::kAttention, ModelScale::kLarge, GetParam(), 16);
}

TEST_P(RandomModels, AttentionConformsOnGpu) {
  REQUIRE_GPU();
  expect_random_models_conform(Family::kAttention, ModelScale::kSmall, GetParam(), 24);
  expect_random_models_conform(Family::kAttention, ModelScale::kLarge, GetParam(), 16);
}

INSTANTIATE_TEST_SUITE_P(, RandomModels, testing::Range(0, kShards));

}  // namespace
}  // namespace fuseline
