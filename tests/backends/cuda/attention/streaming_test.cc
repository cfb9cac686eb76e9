#include <gmock/gmock.h>

#include <functional>
#include <limits>

#include "backends/cuda/attention/streaming_config.h"
#include "backends/device.h"
#include "graph/host_tensor.h"
#include "ops/contract.h"
#include "ops/source.h"
#include "runtime/engine.h"
#include "tests/backends/cuda/plans.h"
#include "tests/support/attention_graphs.h"
#include "tests/support/conformance.h"
#include "tests/support/sketch.h"

namespace fuseline {
namespace {

using enum ElementType;
using enum PointwiseKind;

constexpr double kInfiniteScore = std::numeric_limits<double>::infinity();

using ScoreChange = std::function<Value*(Sketch&, Value* scores)>;

// Of x0 [batch, n, 16] over x1 and x2 [batch, m, 16].
Graph attention_with(ElementType type, const ScoreChange& change, bool zeroes_nans = false) {
  Sketch s;
  const Dim batch = Dim::symbol("batch");
  Value* query = s.input(type, {batch, s.n, 16});
  Value* key = s.input(type, {batch, s.m, 16});
  Value* value = s.input(type, {batch, s.m, 16});
  Value* products = s.mul(s.emit(Contract{"bqd", "bkd", "bqk", kFloat32}, {query, key}),
                          s.scalar(kFloat32, 0.25));
  Value* weights = s.emit(Softmax{}, {change(s, products)});
  if (zeroes_nans) {
    Value* is_nan = s.apply(kNot, s.pointwise(kEqual, {weights, weights}));
    weights = s.pointwise(kSelect, {is_nan, s.scalar(kFloat32, 0), weights});
  }
  s.output(s.emit(Contract{"bqk", "bkd", "bqd"}, {s.cast(weights, type), value}));
  s.graph().tidy();
  return s.graph().clone();
}

Value* hidden_unless(Sketch& s, Value* sees, Value* scores) {
  return s.pointwise(kSelect, {sees, scores, s.scalar(kFloat32, -kInfiniteScore)});
}

Value* with_masks_of_bytes(Sketch& s, Value* scores) {
  Value* along_keys = s.input(kBool, {s.n, s.m});
  Value* along_queries = s.transpose(s.input(kBool, {s.m, s.n}), {1, 0});
  return hidden_unless(s, along_queries, hidden_unless(s, along_keys, scores));
}

Value* with_a_sliding_window(Sketch& s, Value* scores) {
  Value* lead = s.sub(s.emit(Iota{s.m}, {}), s.reshape(s.emit(Iota{s.n}, {}), {s.n, 1}));
  return hidden_unless(s, s.pointwise(kLess, {s.apply(kAbs, lead), s.size(floor_div(s.m, 3))}),
                       scores);
}

Value* with_strided_and_wide_sides(Sketch& s, Value* scores) {
  Value* every_other_key = s.slice(s.input(kFloat16, {2 * s.m}), 0, 1, s.m, 2);
  scores = s.mul(scores, s.input(kFloat32, {s.n, 1}));
  scores = s.add(scores, s.cast(every_other_key, kFloat32));
  return s.add(scores, s.cast(s.input(kInt64, {s.n, s.m}), kFloat32));
}

Value* with_a_dense_bias(Sketch& s, Value* scores) {
  return s.add(scores, s.input(kFloat32, {s.n, s.m}));
}

Configuration general_path(Precision precision = Precision::kFast) {
  Configuration configuration = configuration_of(
      engine_options({.precision = precision}, find_target(Device::kCuda).general()));
  configuration.is_for_sanitizer = is_for_sanitizer();
  return configuration;
}

struct StreamingCase {
  const char* name;
  std::function<Graph()> graph;
  Precision precision = Precision::kFast;

  friend void PrintTo(const StreamingCase& self, std::ostream* out) { *out << self.name; }
};

StreamingCase of_form(const char* name, AttentionForm form,
                      Precision precision = Precision::kFast) {
  form.heads = 1;
  return {name, [form] { return attention_graph(form); }, precision};
}

StreamingCase of_scores(const char* name, ElementType type, const ScoreChange& change) {
  return {name, [=] { return attention_with(type, change); }};
}

class StreamingKernel : public testing::TestWithParam<StreamingCase> {};

TEST_P(StreamingKernel, FitsEveryCardWithoutSpills) {
  for (const Target& target : {Target::a100(), Target::h100().general()}) {
    const BackendOptions options = {{.target = target, .precision = GetParam().precision}};
    const auto graph = std::make_shared<Graph>(GetParam().graph());
    optimize(*graph, options.passes);
    const auto kernels = cuda::kernels_of(*graph, options.passes);
    const auto kernel = std::ranges::find(kernels, "streaming_attention", &cuda::Kernel::entry);
    ASSERT_NE(kernel, kernels.end());
    const cuda::CompiledKernel compiled = cuda::compile(**kernel, target);
    EXPECT_THAT(compiled.log, testing::HasSubstr(" 0 bytes stack frame, 0 bytes spill stores"));
    EXPECT_THAT(compiled.log, testing::Not(testing::HasSubstr("warning")));

    const PlanSummary plan =
        cuda::make_executable(graph, options)->describe(attention_sizes(1, 1, 9, 9).sizes);
    const std::string& launch = plan.steps.back().detail;
    EXPECT_LE(std::stoi(launch.substr(launch.rfind('=') + 1)), cuda::kMostStreamingSharedBytes);
  }
}

// Lines that are aligned and that are not, inner tiles and edges, and keys split among blocks.
TEST_P(StreamingKernel, ConformsOnGpu) {
  REQUIRE_GPU();
  const GraphSource source = source_of(GetParam().graph());
  std::vector<DataSet> data_sets;
  for (const InputSpec& spec : {attention_sizes(1, 1, 136, 160), attention_sizes(1, 1, 131, 147),
                                attention_sizes(2, 3, 19, 7), attention_sizes(1, 2, 1, 801)}) {
    const Tensors inputs = make_inputs(source, spec);
    data_sets.push_back({describe_shapes(inputs), inputs});
  }
  expect_passed(check_case(source, data_sets, std::vector{general_path(GetParam().precision)},
                           {.allow_nan = true}));
}

using Form = AttentionForm;

INSTANTIATE_TEST_SUITE_P(
    Forms, StreamingKernel,
    testing::Values(
        of_form("StartingNode", {.type = kBFloat16,
                                 .bias = Form::Bias::kAlongKeys,
                                 .mask = Form::Mask::kAdded,
                                 .has_gate = true,
                                 .spread = 16}),
        of_form("EndingNode", {.type = kFloat16,
                               .bias = Form::Bias::kAlongQueries,
                               .mask = Form::Mask::kSelected,
                               .zeroes_blind_queries = true,
                               .spread = 8}),
        of_form("Tf32", {.width = 48,
                         .bias = Form::Bias::kAlongKeys,
                         .mask = Form::Mask::kAdded,
                         .has_gate = true}),
        of_form("NarrowTf32", {.bias = Form::Bias::kAlongQueries, .mask = Form::Mask::kAdded}),
        of_form("Strict", {.width = 24, .bias = Form::Bias::kAlongQueries, .spread = 16},
                Precision::kStrict),
        of_form("StrictAndWide", {.width = 256, .value_width = 40}, Precision::kStrict),
        of_form("CausalGroups",
                {.type = kFloat16, .width = 64, .group = 2, .causal = Form::Causal::kSelected}),
        of_form("Width128", {.type = kBFloat16, .width = 128, .mask = Form::Mask::kAdded}),
        of_form("SlicedValues", {.type = kFloat16, .width = 8, .value_width = 200}),
        of_form("OddWidths", {.type = kBFloat16, .width = 21, .value_width = 7, .has_gate = true}),
        of_scores("MasksOfBytes", kBFloat16, with_masks_of_bytes),
        of_scores("SlidingWindow", kFloat16, with_a_sliding_window),
        of_scores("StridedAndWideSides", kFloat32, with_strided_and_wide_sides)),
    testing::PrintToStringParamName());

// Each of ten queries has a trap in its bias, for keys in one block and for keys that are split.
DataSet with_extreme_scores(const GraphSource& source, std::int64_t keys) {
  Tensors inputs = make_inputs(source, attention_sizes(1, 1, 10, keys));
  const auto fill = [&](int query, std::int64_t first, std::int64_t end, double bias) {
    for (std::int64_t key = first; key < end; ++key) {
      set_real(inputs.at("x3"), query * keys + key, bias);
    }
  };
  fill(0, 0, keys - 3, -kInfiniteScore);
  fill(1, 0, keys, -kInfiniteScore);
  fill(2, 0, keys, -1e9);
  fill(3, 0, keys, std::numeric_limits<float>::lowest());
  fill(4, 0, keys / 2, std::numeric_limits<float>::lowest());
  fill(5, keys - 2, keys - 1, std::numeric_limits<double>::quiet_NaN());
  fill(6, 70, 71, kInfiniteScore);
  fill(7, 70, 72, std::numeric_limits<float>::max());
  for (std::int64_t key = 0; key < keys; ++key) {
    fill(8, key, key + 1, static_cast<double>(key) / 8);
    fill(9, key, key + 1, -200 - static_cast<double>(key));
  }
  return {absl::StrCat(keys, " keys"), inputs};
}

TEST(StreamingSoftmax, ExtremeScoresOnGpu) {
  REQUIRE_GPU();
  for (const auto& [type, zeroes_nans] :
       {std::pair(kFloat32, false), std::pair(kFloat16, true), std::pair(kBFloat16, false)}) {
    const GraphSource source = source_of(attention_with(type, with_a_dense_bias, zeroes_nans));
    const std::vector data_sets = {with_extreme_scores(source, 200),
                                   with_extreme_scores(source, 900)};
    expect_passed(check_case(source, data_sets, std::vector{general_path(Precision::kStrict)},
                             {.allow_nan = true}));
  }
}

TEST(StreamingSoftmax, InfiniteAndHugeValuesOnGpu) {
  REQUIRE_GPU();
  const GraphSource source = source_of(attention_with(kFloat32, with_a_dense_bias));
  Tensors inputs = make_inputs(source, attention_sizes(1, 1, 5, 45));
  inputs["x2"] = random_tensor(kFloat32, {1, 45, 16}, 1, 1e30);
  set_real(inputs["x2"], 44 * 16, kInfiniteScore);
  set_real(inputs["x2"], 1, std::numeric_limits<double>::quiet_NaN());
  expect_passed(check_case(source, std::vector<DataSet>{{"values", inputs}},
                           std::vector{general_path(), general_path(Precision::kStrict)},
                           {.allow_nan = true}));
}

TEST(StreamingSoftmax, GivesTheSameBitsOnEveryRunOnGpu) {
  REQUIRE_GPU();
  const GraphSource source = source_of(attention_with(kFloat32, with_a_dense_bias));
  Engine engine(source, general_path().options);
  const Tensors inputs = make_inputs(source, attention_sizes(3, 1, 133, 1001));
  const std::vector<double> first = reals_of(engine.run(inputs).at("y0"));
  for (std::uint64_t seed = 1; seed < 4; ++seed) {
    // Leaves other values in shared memory and in the workspace.
    engine.run(make_inputs(source, attention_sizes(3, 1, 256, 1024), seed));
    EXPECT_EQ(reals_of(engine.run(inputs).at("y0")), first);
  }
}

TEST(StreamingPlan, SplitsTheKeysOnlyOfFewQueries) {
  const Graph graph = attention_graph({.type = kFloat16, .group = 4});
  EXPECT_THAT(planned_steps(graph, attention_sizes(1, 1, 1, 4096).sizes),
              testing::ElementsAre(testing::StartsWith("streaming_attention grid=64x"),
                                   testing::StartsWith("merge_attention")));
  EXPECT_THAT(planned_steps(graph, attention_sizes(1, 1, 4096, 4096).sizes),
              testing::ElementsAre(testing::StartsWith("streaming_attention")));
}

}  // namespace
}  // namespace fuseline
