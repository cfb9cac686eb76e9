#include "passes/simplify/simplify.h"

#include <numbers>

#include "ops/contract.h"
#include "ops/source.h"
#include "passes/match.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

class Simplify : public testing::Test {
 protected:
  using enum PointwiseKind;

  Value* input(Shape shape) {
    return graph.add_input(absl::StrCat("x", graph.inputs().size()),
                           {ElementType::kFloat32, std::move(shape)});
  }
  Value* number(double value) { return b.scalar(ElementType::kFloat32, value); }
  Value* weight(Extents shape) {
    return b.constant(random_tensor(ElementType::kFloat32, std::move(shape), ++seed));
  }
  Value* row_mean(Value* x) { return b.reduce(ReduceKind::kMean, x, {x->rank() - 1}); }
  Value* deviation(Value* mean_square) {
    return b.pointwise(kSqrt, {b.add(mean_square, number(1e-3))});
  }

  // Checks that the graph keeps its meaning, and names the ops that are left, but for constants.
  std::string simplified(const Values& outputs) {
    for (Value* output : outputs) {
      graph.add_output(absl::StrCat("y", graph.outputs().size()), output);
    }
    graph.tidy();
    expect_conforms(graph, {{.sizes = {{"n", 3}}}});
    simplify(graph, context);
    std::string names;
    for (const Node* node : graph.nodes()) {
      if (node->as<Constant>() == nullptr) names += (names.empty() ? "" : " ") + node->op().name();
    }
    return names;
  }

  const Dim n = Dim::symbol("n");
  Graph graph;
  Builder b{graph};
  PassContext context;
  std::uint64_t seed = 0;
};

TEST_F(Simplify, RaisesLayerNorm) {
  Value* x = input({n, 8});
  Value* square = b.pointwise(kPow, {b.sub(x, row_mean(x)), number(2)});
  EXPECT_EQ(simplified({b.div(b.sub(x, row_mean(x)), deviation(row_mean(square)))}), "Normalize");
  EXPECT_TRUE(graph.outputs()[0]->defined_by<Normalize>()->centered);
}

TEST_F(Simplify, RaisesRmsNormWrittenWithAReciprocal) {
  Value* x = input({n, 8});
  EXPECT_EQ(simplified({b.mul(b.div(number(1), deviation(row_mean(b.mul(x, x)))), x)}),
            "Normalize");
  EXPECT_FALSE(graph.outputs()[0]->defined_by<Normalize>()->centered);
}

TEST_F(Simplify, KeepsTheEpsilonOfAFloat64Norm) {
  Value* x = b.cast(input({n, 8}), ElementType::kFloat64);
  Value* square = b.add(row_mean(b.mul(x, x)), b.scalar(ElementType::kFloat64, 1e-60));
  EXPECT_EQ(simplified({b.div(x, b.pointwise(kSqrt, {square}))}), "Cast Normalize");
  EXPECT_EQ(graph.outputs()[0]->defined_by<Normalize>()->epsilon, 1e-60);
}

TEST_F(Simplify, RaisesTheLogarithmOfASoftmax) {
  Value* probabilities = b.slice(b.emit(Softmax{}, {input({n, 8})}), 1, 2, 3);
  EXPECT_EQ(simplified({b.pointwise(kLog, {probabilities})}), "LogSoftmax Slice");
}

TEST_F(Simplify, LeavesTheStatisticsOfAnotherValue) {
  Value* x = input({n, 8});
  Value* other = input({n, 8});
  EXPECT_EQ(simplified({b.div(x, deviation(row_mean(b.mul(other, other))))}),
            "Mul ReduceMean Add Sqrt Div");
}

TEST_F(Simplify, RemarksOnStatisticsThatBroadcastAlongTheWrongAxis) {
  Value* x = input({8, 8});
  EXPECT_EQ(simplified({b.div(x, deviation(b.reshape(row_mean(b.mul(x, x)), {1, 8})))}),
            "Mul ReduceMean Reshape Add Sqrt Div");
  ASSERT_EQ(context.remarks.size(), 1);
  EXPECT_TRUE(context.remarks[0].text.starts_with("not a LayerNorm"));
}

TEST_F(Simplify, RaisesActivationsAndKeepsWhatIsUsedOutsideTheMatch) {
  Value* x = input({n, 8});
  Value* sigmoid = b.pointwise(kSigmoid, {x});
  Value* gate = b.add(number(1), b.pointwise(kErf, {b.div(x, number(std::numbers::sqrt2))}));
  EXPECT_EQ(simplified({b.mul(sigmoid, x), sigmoid, b.mul(b.mul(x, gate), number(0.5))}),
            "Silu Sigmoid Gelu");
}

TEST_F(Simplify, FoldsScaleAndBiasIntoWeights) {
  Value* z = b.add(b.mul(b.emit(Normalize{1e-5F}, {input({n, 8})}), weight({8})), weight({8}));
  EXPECT_EQ(simplified({b.add(b.project(z, weight({8, 4})), weight({4}))}),
            "Normalize Contract Add");
}

TEST_F(Simplify, SplitsAPackedWeight) {
  Value* packed = b.pointwise(kRelu, {b.project(input({n, 8}), weight({8, 6}))});
  EXPECT_EQ(simplified({b.slice(packed, 1, 0, 2), b.slice(packed, 1, 2, 4)}),
            "Contract Relu Contract Relu");
}

TEST_F(Simplify, KeepsAPackedWeightThatIsAlsoNeededWhole) {
  Value* packed = b.project(input({n, 8}), weight({8, 6}));
  EXPECT_EQ(simplified({b.slice(packed, 1, 0, 2), packed}), "Contract Slice");
}

TEST_F(Simplify, SplitsInterleavedChannelsThatWereMovedToTheFront) {
  Value* x = input({n, n, 8});
  const auto channels_first = [&] { return b.transpose(b.project(x, weight({8, 6})), {2, 0, 1}); };
  Value* masked = b.mul(channels_first(), input({1, n, n}));
  Value* pairs = b.reshape(b.mul(masked, b.pointwise(kSigmoid, {channels_first()})), {3, 2, n, n});
  const auto half = [&](int which) { return b.reshape(b.slice(pairs, 1, which, 1), {3, n, n}); };
  simplified({b.transpose(b.emit(Contract{"cik", "cjk", "cij"}, {half(0), half(1)}), {1, 2, 0})});
  EXPECT_EQ(graph.outputs()[0]->producer()->op().attributes(), "ikc,jkc->ijc");
}

TEST_F(Simplify, SeesThroughAFlattenedBatchedProduct) {
  const auto planes = [&] {
    return b.reshape(b.transpose(input({2, n, n, 4}), {0, 3, 1, 2}), {8, n, n});
  };
  Value* product =
      b.reshape(b.emit(Contract{"bik", "bkj", "bij"}, {planes(), planes()}), {2, 4, n, n});
  EXPECT_EQ(simplified({b.transpose(product, {0, 2, 3, 1})}), "Contract");
}

TEST_F(Simplify, SeesThroughAGemmOnFlattenedRows) {
  Value* rows = b.reshape(input({2, n, 8}), {2 * n, 8});
  Value* gemm = b.add(b.emit(Contract{"ik", "jk", "ij"}, {rows, weight({4, 8})}), weight({4}));
  EXPECT_EQ(simplified({b.reshape(gemm, {2, n, 4})}), "Contract Add");
  EXPECT_TRUE(is_projection(graph.outputs()[0]->source()));
}

TEST_F(Simplify, RaisesAGeluWhoseQuotientHasAnotherType) {
  Value* x = input({n, 8});
  Value* quotient =
      b.div(b.cast(x, ElementType::kFloat64), b.scalar(ElementType::kFloat64, std::numbers::sqrt2));
  Value* gate = b.add(b.pointwise(kErf, {b.cast(quotient, x->element())}), number(1));
  EXPECT_EQ(simplified({b.mul(b.mul(x, number(0.5)), gate)}), "Gelu");
}

TEST_F(Simplify, SpellsACubeAndAShiftedTanhCheaply) {
  Value* cube = b.pointwise(kPow, {input({n, 8}), number(3)});
  EXPECT_EQ(simplified({b.add(number(1), b.pointwise(kTanh, {cube}))}), "Mul Mul Mul Sigmoid Mul");
}

TEST_F(Simplify, DropsConditionsThatTheBoundsOfAnIndexDecide) {
  Value* positions = b.emit(Iota{n}, {});
  Value* is_inside = b.pointwise(kAnd, {b.pointwise(kLessOrEqual, {b.size(0), positions}),
                                        b.pointwise(kLess, {positions, b.size(n)})});
  Value* is_past = b.pointwise(kLess, {b.size(n), b.add(positions, b.size(1))});
  Value* x = input({n});
  Value* kept = b.pointwise(kSelect, {is_inside, b.pointwise(kExp, {x}), x});
  EXPECT_EQ(simplified({b.pointwise(kSelect, {is_past, number(0), kept})}), "Exp");
}

TEST_F(Simplify, KeepsConditionsThatFailForOneIndex) {
  Value* positions = b.emit(Iota{n}, {});
  Value* is_inner = b.pointwise(kAnd, {b.pointwise(kLess, {b.size(0), positions}),
                                       b.pointwise(kLess, {positions, b.size(n - 1)})});
  const std::string ops = simplified({b.pointwise(kSelect, {is_inner, input({n}), number(0)})});
  EXPECT_TRUE(ops.ends_with("Less And Select")) << ops;
}

TEST_F(Simplify, CancelsMovement) {
  Value* x = input({n, 4, 6});
  Value* joined =
      b.concat({input({n, 4, 2}), b.transpose(b.transpose(x, {1, 2, 0}), {2, 0, 1})}, 2);
  EXPECT_EQ(simplified({b.slice(b.slice(joined, 2, 3, 5), 2, 1, 2, 2)}), "Slice");
  EXPECT_EQ(graph.outputs()[0]->source(), x);
}

TEST_F(Simplify, AFailedMatchBindsNothing) {
  using namespace match;
  Value* x = input({n});
  Value* bound = nullptr;
  EXPECT_FALSE(matches(b.mul(x, input({n})), op(kMul, {bind(bound), bind(bound)})));
  EXPECT_EQ(bound, nullptr);
  EXPECT_TRUE(matches(b.mul(number(2), x), op(kMul, {bind(bound), match::number(2)})));
  EXPECT_EQ(bound, x);
}

TEST_F(Simplify, ThePipelineNamesThePassThatBreaksTheGraph) {
  graph.add_output("y", b.pointwise(kRelu, {input({n, 8})}));
  input({n, 4});
  const Pass faulty = {"swap_input", [](Graph& broken, PassContext&) {
                         broken.set_operand(broken.nodes().back(), 0, broken.inputs().back());
                       }};
  const absl::Status status = guarded([&] {
    run_passes({&faulty, 1}, graph, context);
    return absl::OkStatus();
  });
  EXPECT_NE(std::string(status.message()).find("pass 'swap_input' failed"), std::string::npos);
}

}  // namespace
}  // namespace fuseline
