#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "backends/cpu/backend.h"
#include "backends/device.h"
#include "graph/host_tensor.h"
#include "runtime/engine.h"
#include "tests/backends/cpu/support.h"
#include "tests/support/attention_graphs.h"
#include "tests/support/pair_blocks.h"

namespace fuseline::cpu {
namespace {

using ::testing::Contains;
using ::testing::Field;
using enum ElementType;
using Bias = AttentionForm::Bias;
using Causal = AttentionForm::Causal;
using Mask = AttentionForm::Mask;

Graph optimized(Graph graph) {
  optimize(graph, {});
  return graph;
}

PlanSummary plan_of(const Graph& graph, const Sizes& sizes) {
  return cpu::make_executable(std::make_shared<Graph>(graph.clone()), {})->describe(sizes);
}

void expect_streamed(const Graph& fused, const Sizes& sizes) {
  EXPECT_THAT(plan_of(fused, sizes).steps,
              Contains(Field(&PlanSummary::Step::action, "streamed attention")));
}

void expect_streams_right(const AttentionForm& form, const InputSpec& spec,
                          const CheckOptions& options = {}) {
  const Graph graph = optimized(attention_graph(form));
  expect_streamed(graph, spec.sizes);
  expect_kernels_conform(graph, spec, options);
}

Tensor result_of(const Graph& graph, const Tensors& inputs, int threads) {
  expect_streamed(optimized(graph.clone()), attention_sizes(1, 1, 1, 1).sizes);
  Engine engine(source_of(graph), {.backend = {.passes = {.target = host_target(threads)}}});
  return engine.run(inputs).at("y");
}

// The result of one query whose keys have these scores and these values.
double weighted_mean(const std::vector<float>& scores, const std::vector<float>& values) {
  constexpr std::int64_t kWidth = 4;  // So the scale is a half.
  const auto rows_of = [](const std::vector<float>& numbers) {
    const Tensor rows = host_tensor(kFloat32, {1, 1, std::ssize(numbers), kWidth});
    float* next = rows.values<float>().data();
    for (const float number : numbers) next = std::fill_n(next, kWidth, number);
    return rows;
  };
  const Tensors inputs = {{"q", rows_of({0.5F})}, {"k", rows_of(scores)}, {"v", rows_of(values)}};
  return real_at(result_of(attention_graph({.width = kWidth, .heads = 1}), inputs, 2), 0);
}

TEST(CpuAttention, SeveralBlocksAndTiles) {
  expect_streams_right({.width = 8, .value_width = 20, .heads = 1, .bias = Bias::kAlongKeys},
                       attention_sizes(1, 1, 401, 270));
  expect_streams_right({.type = kFloat16, .width = 72, .heads = 1, .mask = Mask::kFilled},
                       attention_sizes(1, 2, 25, 530));
}

TEST(CpuAttention, FewQueriesReadWideHeadsInPlace) {
  for (const std::int64_t queries : {1, 2, 9}) {
    expect_streams_right({.width = 64, .heads = 1}, attention_sizes(1, 1, queries, 200));
    expect_streams_right({.type = kFloat16, .width = 136, .heads = 1},
                         attention_sizes(1, 1, queries, 70));
  }
}

// A bias is copied first only if several rows share it.
TEST(CpuAttention, ABiasThatDoesNotRunAlongTheKeys) {
  for (const std::int64_t rows : {1, 4}) {
    expect_streams_right({.width = 8, .bias = Bias::kAlongQueries, .mask = Mask::kAdded},
                         attention_sizes(1, rows, 27, 261));
    expect_streams_right(
        {.type = kBFloat16, .width = 8, .bias = Bias::kHeadsLast, .has_gate = true},
        attention_sizes(2, rows, 27, 35));
  }
}

TEST(CpuAttention, CausalWithMoreOrFewerKeysThanQueries) {
  AttentionForm form = {.width = 8, .heads = 1, .causal = Causal::kSelected};
  expect_streams_right(form, attention_sizes(1, 1, 390, 400));
  expect_streams_right(form, attention_sizes(1, 1, 3, 258));
  expect_streams_right(form, attention_sizes(1, 1, 90, 30), {.allow_nan = true});
  form.zeroes_blind_queries = true;
  expect_streams_right(form, attention_sizes(1, 1, 90, 30));
}

TEST(CpuAttention, FewQueriesShareOutManyKeys) {
  for (const std::int64_t queries : {1, 2}) {
    expect_streams_right({.width = 8,
                          .heads = 1,
                          .group = 3,
                          .bias = Bias::kAlongKeys,
                          .causal = Causal::kSelected,
                          .has_gate = true,
                          .spread = 4},
                         attention_sizes(1, 1, queries, 3100));
  }
  expect_streams_right({.type = kBFloat16, .width = 8, .heads = 1}, attention_sizes(1, 1, 1, 2100));
}

// Row r sees only the keys from 1000 * r on, so whole tiles and parts are hidden, and then all.
TEST(CpuAttention, LeadingKeysAreHidden) {
  constexpr std::int64_t kKeys = 2900;
  for (const Mask mask : {Mask::kSelected, Mask::kAdded}) {
    const GraphSource source = source_of(attention_graph(
        {.width = 8, .heads = 1, .mask = mask, .zeroes_blind_queries = mask == Mask::kSelected}));
    const DataSet data = {"padded", make_inputs(source, attention_sizes(1, 4, 2, kKeys))};
    const Tensor& is_seen = data.inputs.at("mask");
    for (std::int64_t i = 0; i < is_seen.size(); ++i) {
      set_integer(is_seen, i, i % kKeys >= i / kKeys * 1000 ? 1 : 0);
    }
    expect_passed(check_case(source, {&data, 1}, host_configurations()));
  }
}

TEST(CpuAttention, AScoreThatIsNotFiniteSpoilsOnlyItsQuery) {
  using Limits = std::numeric_limits<double>;
  constexpr std::int64_t kKeys = 2100;
  const GraphSource source = source_of(attention_graph(
      {.width = 8, .heads = 1, .bias = Bias::kAlongKeys, .zeroes_blind_queries = true}));
  const DataSet data = {"spoiled", make_inputs(source, attention_sizes(1, 1, 4, kKeys))};
  set_real(data.inputs.at("bias"), 3, Limits::quiet_NaN());
  set_real(data.inputs.at("bias"), 2 * kKeys - 1, Limits::quiet_NaN());
  set_real(data.inputs.at("bias"), 2 * kKeys + 700, Limits::infinity());
  expect_passed(check_case(source, {&data, 1}, host_configurations(), {.allow_nan = true}));
}

// The scores rise all along, so that every tile rescales the sums. The result is the mean position,
// in [0, 1], under the weights e^position.
TEST(CpuAttention, AMillionKeysLoseNoAccuracy) {
  constexpr int kKeys = 1 << 20;
  std::vector<float> positions;
  for (int i = 0; i < kKeys; ++i) positions.push_back((static_cast<float>(i) + 0.5F) / kKeys);
  EXPECT_NEAR(weighted_mean(positions, positions), 1 / std::expm1(1.0), 1e-6);
}

// Many processors would take a hundred times as long over it.
TEST(CpuAttention, ADenormalTermCountsAsZero) {
  EXPECT_NEAR(weighted_mean({0, -30}, {0, 1e-24F}) * 1e24 * std::exp(30), 1, 1e-5);
  EXPECT_EQ(weighted_mean({0, -30}, {0, 1e-27F}), 0);
}

TEST(CpuAttention, TheThreadsChangeNoBit) {
  const Graph graph = attention_graph({.heads = 1, .causal = Causal::kSelected});
  for (const InputSpec& spec : {attention_sizes(1, 2, 500, 600), attention_sizes(1, 1, 100, 5000),
                                attention_sizes(1, 1, 1, 20000)}) {
    const Tensors inputs = make_inputs(source_of(graph), spec);
    const std::vector<double> alone = reals_of(result_of(graph, inputs, 1));
    for (const int threads : {2, 5}) EXPECT_EQ(reals_of(result_of(graph, inputs, threads)), alone);
  }
}

TEST(CpuAttention, ATriangleModuleNeverHoldsItsScores) {
  for (const ElementType type : {kFloat32, kBFloat16}) {
    for (const bool incoming : {false, true}) {
      const Graph graph = optimized(triangle_attention_graph(
          {.type = type, .width = 128, .hidden = 128, .incoming = incoming}));
      constexpr std::int64_t kPairChannels = 1024 * 1024 * 128;
      EXPECT_LE(plan_of(graph, {{"batch", 1}, {"n", 1024}}).workspace_bytes,
                6 * kPairChannels * size_of(type));
    }
  }
}

}  // namespace
}  // namespace fuseline::cpu
