#include <gmock/gmock.h>

#include <algorithm>
#include <array>

#include "backends/cuda/matmul/cublas.h"
#include "backends/cuda/plan/program.h"
#include "graph/host_tensor.h"
#include "ops/builder.h"
#include "ops/contract.h"
#include "tests/backends/cuda/plans.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

using enum ElementType;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::StartsWith;

// Each letter's size is the symbol of that name.
Value* add_lettered_input(Graph& graph, const char* name, const std::string& letters,
                          ElementType type) {
  Shape shape;
  for (const char letter : letters) shape.push_back(Dim::symbol({letter}));
  return graph.add_input(name, {type, shape});
}

Value* add_contraction(Graph& graph, const Contract& op, ElementType type) {
  return graph
      .add(op, {add_lettered_input(graph, "a", op.lhs, type),
                add_lettered_input(graph, "b", op.rhs, type)})
      ->result();
}

Graph contraction_graph(const Contract& op, ElementType type = kFloat32) {
  Graph graph;
  graph.add_output("y", add_contraction(graph, op, type));
  return graph;
}

// The bias runs along "j".
Graph with_bias_and_relu(const Contract& op, ElementType type) {
  Graph graph;
  Builder builder(graph);
  Value* sums = add_contraction(graph, op, type);
  Value* biased = builder.add(sums, add_lettered_input(graph, "bias", "j", type));
  graph.add_output("y", builder.pointwise(PointwiseKind::kRelu, {biased}));
  return graph;
}

Graph linear_relu_graph(ElementType type) {
  Graph graph;
  Builder builder(graph);
  Value* x = graph.add_input("x", {type, {Dim::symbol("m"), 72}});
  Value* sums = builder.project(x, builder.constant(random_tensor(type, {72, 40}, 1)));
  Value* biased = builder.add(builder.constant(random_tensor(type, {40}, 2)), sums);
  graph.add_output("y", builder.pointwise(PointwiseKind::kRelu, {biased}));
  return graph;
}

// A Linear layer on pairs, whose two axes are swapped before it or after.
Graph swapped_rows_graph(ElementType type, bool swaps_result) {
  Graph graph;
  Builder builder(graph);
  Value* x = graph.add_input("x", {type, {Dim::symbol("n"), Dim::symbol("m"), 72}});
  if (!swaps_result) x = builder.transpose(x, {1, 0, 2});
  Value* y = builder.add(builder.project(x, builder.constant(random_tensor(type, {72, 104}, 1))),
                         builder.constant(random_tensor(type, {104}, 2)));
  graph.add_output("y", swaps_result ? builder.transpose(y, {1, 0, 2}) : y);
  return graph;
}

// Queries times keys, which are the first and the last third of one tensor.
Graph packed_scores_graph(ElementType type, int width) {
  Graph graph;
  Builder builder(graph);
  Value* x = graph.add_input("x", {type, {Dim::symbol("n"), Dim::symbol("m"), 3 * width}});
  graph.add_output(
      "y", builder.emit(Contract{"bik", "bjk", "bij"},
                        {builder.slice(x, 2, 0, width), builder.slice(x, 2, 2 * width, width)}));
  return graph;
}

// For the plain kernel, for the library, and with nothing to sum.
std::vector<InputSpec> matmul_sizes() {
  return {{.sizes = {{"b", 2}, {"h", 3}, {"i", 5}, {"j", 1}, {"k", 7}}},
          {.sizes = {{"b", 2}, {"h", 3}, {"i", 83}, {"j", 88}, {"k", 81}}},
          {.sizes = {{"b", 2}, {"h", 3}, {"i", 5}, {"j", 4}, {"k", 0}}}};
}

void expect_matmul_conforms(const Contract& op, ElementType type = kFloat32) {
  SCOPED_TRACE(op.attributes() + " " + name_of(type));
  std::vector<InputSpec> specs = matmul_sizes();
  for (InputSpec& spec : specs) {
    std::erase_if(spec.sizes, [&](const auto& size) {
      return (op.lhs + op.rhs).find(size.first) == std::string::npos;
    });
  }
  expect_conforms(contraction_graph(op, type), specs);
}

TEST(MatmulPlan, EveryOrderOfAxesIsOneLibraryCallAtLast) {
  const Sizes sizes = {{"b", 2}, {"h", 3}, {"i", 60}, {"j", 61}, {"k", 62}};
  for (std::string lhs = "bhik"; std::ranges::next_permutation(lhs).found;) {
    for (const char* result : {"bhij", "hbji", "bihj", "ijbh", "jhib"}) {
      EXPECT_THAT(planned_steps(contraction_graph({lhs, "kbhj", result}), sizes),
                  testing::Contains(StartsWith("cublasLtMatmul float32 batch=6")).Times(1));
    }
  }
}

TEST(MatmulPlan, PlanesAreOneLibraryCallInEitherDirection) {
  const Sizes sizes = {{"h", 128}, {"b", 2}, {"i", 8192}, {"j", 8192}, {"k", 8192}};
  EXPECT_THAT(planned_steps(contraction_graph({"hbik", "hbjk", "hbij"}, kFloat16), sizes),
              ElementsAre("cublasLtMatmul float16 batch=256 m=8192 n=8192 k=8192 NT"));
  EXPECT_THAT(planned_steps(contraction_graph({"hbki", "hbkj", "hbij"}, kFloat16), sizes),
              ElementsAre("cublasLtMatmul float16 batch=256 m=8192 n=8192 k=8192 TN"));
}

TEST(MatmulPlan, AnOperandRepeatsOverTheOthersOuterAxis) {
  EXPECT_THAT(planned_steps(contraction_graph({"ik", "bkj", "bij"}),
                            {{"b", 4}, {"i", 64}, {"j", 65}, {"k", 66}}),
              ElementsAre("cublasLtMatmul float32 batch=4 m=64 n=65 k=66 NN"));
}

TEST(MatmulPlan, TransposesOnlyAtSizesThatNeedIt) {
  const auto steps = [](std::int64_t batch, std::int64_t n) {
    return planned_steps(contraction_graph({"bihk", "bjhk", "bhij"}),
                         {{"b", batch}, {"h", 12}, {"i", n}, {"j", n}, {"k", 32}});
  };
  EXPECT_THAT(steps(2, 16), ElementsAre(StartsWith("direct_matmul")));
  EXPECT_THAT(steps(1, 64), ElementsAre("cublasLtMatmul float32 batch=12 m=64 n=64 k=32 NT"));
  EXPECT_EQ(steps(2, 64).size(), 3);
}

TEST(MatmulPlan, LargeHeadsAreACallEach) {
  EXPECT_THAT(planned_steps(contraction_graph({"bihk", "bjhk", "bhij"}, kFloat16),
                            {{"b", 64}, {"h", 2}, {"i", 1024}, {"j", 1024}, {"k", 64}}),
              testing::AllOf(testing::SizeIs(2), testing::Each(HasSubstr("batch=64"))));
}

TEST(MatmulPlan, ReadsAndWritesSwappedRowsWhereTheMatricesStayLarge) {
  const auto steps = [](bool swaps_result, std::int64_t n) {
    return planned_steps(swapped_rows_graph(kFloat16, swaps_result), {{"n", n}, {"m", 100}});
  };
  for (const bool swaps_result : {false, true}) {
    EXPECT_THAT(steps(swaps_result, 200),
                ElementsAre(EndsWith("batch=100 m=200 n=104 k=72 NN +bias")));
    EXPECT_THAT(steps(swaps_result, 1), ElementsAre(EndsWith("batch=1 m=100 n=104 k=72 NN +bias")));
    EXPECT_EQ(steps(swaps_result, 50).size(), 2);
  }
}

TEST(MatmulPlan, ReadsAlignedSlicesInPlace) {
  const Sizes sizes = {{"n", 3}, {"m", 100}};
  EXPECT_THAT(planned_steps(packed_scores_graph(kFloat16, 32), sizes),
              ElementsAre("cublasLtMatmul float16 batch=3 m=100 n=100 k=32 NT"));
  EXPECT_EQ(planned_steps(packed_scores_graph(kFloat16, 33), sizes).size(), 3);
}

TEST(MatmulPlan, OnlyLargeFastMatmulsUseTf32) {
  const Graph graph = contraction_graph({"ik", "kj", "ij"});
  const auto cube = [](std::int64_t n) { return Sizes{{"i", n}, {"j", n}, {"k", n}}; };
  EXPECT_THAT(planned_steps(graph, cube(512)), ElementsAre(HasSubstr("tf32")));
  EXPECT_THAT(planned_steps(graph, cube(512), Precision::kStrict),
              ElementsAre(HasSubstr("float32")));
  EXPECT_THAT(planned_steps(graph, cube(128)), ElementsAre(HasSubstr("float32")));
  EXPECT_THAT(planned_steps(graph, cube(16)), ElementsAre(StartsWith("direct_matmul")));
}

TEST(MatmulPlan, BiasAndReluJoinTheMatmul) {
  EXPECT_THAT(planned_steps(linear_relu_graph(kFloat32), {{"m", 3}}),
              ElementsAre(StartsWith("direct_matmul")));
  EXPECT_THAT(planned_steps(linear_relu_graph(kFloat32), {{"m", 300}}),
              ElementsAre(EndsWith("+bias +relu")));
}

TEST(MatmulPlan, ALibraryMatmulBringsItsOwnRelu) {
  const PassOptions options = {.target = Target::h100()};
  Graph graph = linear_relu_graph(kFloat32);
  optimize(graph, options);
  std::vector<Tensor> constants;
  const cuda::Program program(graph, {options, constants});
  const cuda::Plan plan = program.plan({{"m", 300}});
  const auto& matmul = std::get<cuda::Matmul>(plan.steps.at(0).action);
  ASSERT_TRUE(matmul.rectifier);
  EXPECT_THAT(program.kernels(), testing::Contains(matmul.rectifier->kernel));
}

TEST(MatmulPlan, KernelsCompile) {
  expect_kernels_compile(contraction_graph({"ik", "kj", "ij"}, kInt8));
  expect_kernels_compile(contraction_graph({"ik", "kj", "ij", kFloat32}, kBFloat16));
  expect_kernels_compile(with_bias_and_relu({"ik", "kj", "ij"}, kFloat16));
}

TEST(GpuMatmul, LayoutsThatTheLibraryTakes) {
  for (const Contract& op : std::vector<Contract>{{"ik", "kj", "ij"},
                                                  {"ki", "jk", "ji"},
                                                  {"hbik", "hbjk", "hbij"},
                                                  {"hbki", "hbkj", "hbij"},
                                                  {"ihk", "jhk", "ihj"},
                                                  {"ik", "bkj", "bij"},
                                                  {"ijk", "k", "ij"},
                                                  {"j", "ijk", "ik"},
                                                  {"ijk", "ijk", ""}}) {
    expect_matmul_conforms(op);
  }
}

TEST(GpuMatmul, LayoutsThatNeedTransposing) {
  for (const Contract& op : std::vector<Contract>{{"bikh", "bjkh", "bijh"},
                                                  {"bihk", "bjhk", "bhij"},
                                                  {"kih", "hjk", "ij"},
                                                  {"ik", "j", "ijk"}}) {
    expect_matmul_conforms(op);
  }
}

TEST(GpuMatmul, LayoutsThatTheLibraryTakesForOneSequence) {
  for (const Contract& op :
       std::vector<Contract>{{"bihk", "bjhk", "bhij"}, {"bhik", "bkhj", "bihj"}}) {
    expect_conforms(contraction_graph(op),
                    {{.sizes = {{"b", 1}, {"h", 3}, {"i", 83}, {"j", 88}, {"k", 81}}},
                     {.sizes = {{"b", 1}, {"h", 12}, {"i", 1}, {"j", 701}, {"k", 64}}}});
  }
}

TEST(GpuMatmul, LargeHeads) {
  const Graph graph = contraction_graph({"bhik", "bkhj", "bjhi"}, kFloat64);
  const Sizes sizes = {{"b", 13200}, {"h", 2}, {"i", 8}, {"j", 10}, {"k", 12}};
  ASSERT_THAT(planned_steps(graph, sizes), testing::Each(StartsWith("cublasLtMatmul")));
  expect_conforms(graph, {{.sizes = sizes}});
}

TEST(GpuMatmul, TypesAndScales) {
  for (const ElementType type : {kFloat16, kBFloat16, kFloat64, kInt32, kInt64}) {
    expect_matmul_conforms({"bik", "bkj", "bij"}, type);
  }
  expect_matmul_conforms({"bik", "bjk", "bij", kFloat32, 0.5, Dim::symbol("k")}, kFloat16);
  expect_matmul_conforms({"bik", "bjk", "bij", kFloat16}, kFloat32);
}

TEST(GpuMatmul, LargeEnoughForTf32) {
  expect_conforms(contraction_graph({"ik", "kj", "ij"}),
                  {{.sizes = {{"i", 260}, {"j", 256}, {"k", 257}}}});
}

TEST(LibraryRelu, IsTrustedOnlyWhereItWasTried) {
  EXPECT_TRUE(cuda::relu_passes_nan({13'01'00, 90, 66}));
  for (const std::size_t version : {13'00'00, 13'01'01, 13'02'00}) {
    EXPECT_FALSE(cuda::relu_passes_nan({version, 90, 66}));
  }
  EXPECT_FALSE(cuda::relu_passes_nan({13'01'00, 100, 66}));
}

CONFORMANCE_TEST(MatmulViews, SwappedRows) {
  for (const ElementType type : {kFloat32, kFloat16}) {
    for (const bool swaps_result : {false, true}) {
      expect_conforms(swapped_rows_graph(type, swaps_result), {{.sizes = {{"n", 3}, {"m", 2}}},
                                                               {.sizes = {{"n", 0}, {"m", 2}}},
                                                               {.sizes = {{"n", 1}, {"m", 80}}},
                                                               {.sizes = {{"n", 11}, {"m", 9}}},
                                                               {.sizes = {{"n", 3}, {"m", 105}}}});
    }
  }
}

CONFORMANCE_TEST(MatmulViews, Slices) {
  for (const int width : {32, 33}) {
    expect_conforms(packed_scores_graph(kFloat32, width),
                    {{.sizes = {{"n", 2}, {"m", 1}}}, {.sizes = {{"n", 3}, {"m", 100}}}});
  }
}

CONFORMANCE_TEST(MatmulViews, SliceOfOpenLength) {
  Graph graph;
  Builder builder(graph);
  const Dim depth = Dim::symbol("k");
  Value* x = builder.slice(graph.add_input("x", {kFloat32, {90, 104}}), 1, 4, depth);
  Value* y = builder.slice(graph.add_input("y", {kFloat32, {80, 128}}), 1, 0, depth);
  graph.add_input("sized", {kFloat32, {depth}});
  graph.add_output("z", builder.emit(Contract{"ik", "jk", "ij"}, {x, y}));
  expect_conforms(graph, {{.sizes = {{"k", 0}}}, {.sizes = {{"k", 99}}}, {.sizes = {{"k", 100}}}});
}

CONFORMANCE_TEST(MatmulViews, ResultWithItsChannelsFirst) {
  Graph graph;
  Builder builder(graph);
  Value* x = graph.add_input("x", {kFloat32, {Dim::symbol("n"), Dim::symbol("m"), 73}});
  Value* y = builder.project(x, builder.constant(random_tensor(kFloat32, {73, 40}, 1)));
  graph.add_output("y", builder.transpose(y, {0, 2, 1}));
  expect_conforms(graph, {{.sizes = {{"n", 2}, {"m", 5}}}, {.sizes = {{"n", 3}, {"m", 100}}}});
}

CONFORMANCE_TEST(MatmulViews, OperandBroadcastOverTheBatch) {
  Graph graph;
  Builder builder(graph);
  const Dim n = Dim::symbol("n");
  Value* queries = graph.add_input("q", {kFloat32, {4, n, 32}});
  Value* keys = builder.broadcast(graph.add_input("k", {kFloat32, {1, n, 32}}), {4, n, 32});
  graph.add_output("y", builder.emit(Contract{"hik", "hjk", "hij"}, {queries, keys}));
  expect_conforms(graph, {{.sizes = {{"n", 5}}}, {.sizes = {{"n", 100}}}});
}

CONFORMANCE_TEST(MatmulEpilogue, BiasAndRelu) {
  for (const ElementType type : {kFloat32, kFloat16}) {
    expect_conforms(linear_relu_graph(type), {{.sizes = {{"m", 3}}}, {.sizes = {{"m", 300}}}});
  }
}

CONFORMANCE_TEST(MatmulEpilogue, PassesNanOn) {
  for (const ElementType type : {kFloat32, kFloat16}) {
    const Tensor x = random_tensor(type, {300, 72}, 3);
    set_real(x, 100, std::numeric_limits<double>::quiet_NaN());
    expect_conforms(linear_relu_graph(type), {{.values = {{"x", x}}}}, {.allow_nan = true});
  }
}

class GpuLibraryRelu : public testing::TestWithParam<ElementType> {};

// cuBLASLt has a kernel for each of these, and the ReLU of some turns NaN into zero.
TEST_P(GpuLibraryRelu, PassesNanOn) {
  const std::vector<std::array<std::int64_t, 3>> sizes = {
      {1, 600, 1024}, {1309, 128, 256}, {301, 257, 255}, {16, 256, 4096},
      {90, 102, 70},  {33, 65, 4099},   {4, 1024, 512}};
  std::vector<InputSpec> specs;
  for (const auto [i, j, k] : sizes) {
    const Tensor a = random_tensor(GetParam(), {i, k}, 3);
    set_real(a, 5, std::numeric_limits<double>::quiet_NaN());
    specs.push_back({.sizes = {{"j", j}}, .values = {{"a", a}}});
  }
  for (const char* weights : {"kj", "jk"}) {
    SCOPED_TRACE(weights);
    expect_conforms(with_bias_and_relu({"ik", weights, "ij"}, GetParam()), specs,
                    {.allow_nan = true});
  }
}

INSTANTIATE_TEST_SUITE_P(, GpuLibraryRelu, testing::Values(kFloat32, kFloat16, kBFloat16, kFloat64),
                         [](const auto& test) { return name_of(test.param); });

}  // namespace
}  // namespace fuseline
