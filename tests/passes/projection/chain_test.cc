// Two projections as one GPU kernel, with the hidden values between them kept on chip.
#include <algorithm>

#include "graph/host_tensor.h"
#include "graph/print.h"
#include "tests/passes/projection/support.h"
#include "tests/support/conformance.h"
#include "tests/support/live_weights.h"
#include "tests/support/pair_blocks.h"
#include "tools/conformance/inputs.h"

namespace fuseline {
namespace {

using enum ElementType;
using enum PointwiseKind;

void expect_conforms_in(std::int64_t kernels, const Graph& graph) {
  const Graph fused = optimized_for_h100(graph);
  EXPECT_EQ(launches(fused), kernels) << to_string(fused);
  expect_conforms(graph, {pairs_of(2, 6)});
}

Value* gated_hidden(PairBlocks& blocks, std::int64_t width) {
  Builder& builder = blocks.builder();
  Value* z = blocks.layer_norm(blocks.x());
  Value* gate = builder.pointwise(kSilu, {blocks.linear(z, width)});
  return builder.mul(gate, blocks.linear(z, width));
}

CONFORMANCE_TEST(HiddenChain, TakesEveryActivation) {
  for (const PointwiseKind gate : {kSilu, kGelu, kRelu, kSigmoid}) {
    expect_conforms_in(1, transition_graph({.hidden = 128, .mask = {}, .biases = true}, gate));
  }
}

CONFORMANCE_TEST(HiddenChain, TakesEveryTypeAndOddCountsOfSlabs) {
  for (const TriangleForm& form : std::vector<TriangleForm>{
           {.type = kBFloat16, .width = 64, .hidden = 256, .mask = {}},
           {.type = kFloat16, .width = 96, .hidden = 160, .mask = {}, .biases = true},
           {.type = kFloat32, .width = 96, .hidden = 32, .mask = {}}}) {
    expect_conforms_in(1, transition_graph(form, kSilu));
  }
}

CONFORMANCE_TEST(HiddenChain, TakesLiveWeightsAndALastMatmulWithNoEpilogue) {
  PairBlocks blocks({.type = kBFloat16, .mask = {}});
  const Graph graph = blocks.finish(blocks.linear(gated_hidden(blocks, 128), 64));
  expect_conforms_in(1, graph);
  EXPECT_EQ(launches(optimized_for_h100(LiveGraph(graph, {.is_mixed = true}).graph)), 1);
  expect_conforms_live(graph, {pairs_of(1, 9)}, {.is_mixed = true});
}

CONFORMANCE_TEST(HiddenChain, BothEpiloguesMayHaveFurtherOperands) {
  for (const ElementType type : {kFloat32, kBFloat16}) {
    PairBlocks blocks({.type = type, .mask = {}, .biases = true});
    Builder& builder = blocks.builder();
    const auto input = [&](const char* name, std::int64_t width) {
      Shape shape = blocks.x()->shape();
      shape.back() = width;
      return builder.graph().add_input(name, {type, shape});
    };
    Value* hidden = builder.add(gated_hidden(blocks, 192), input("offset", 192));
    Value* update = blocks.linear(builder.mul(hidden, input("by_row", 1)), 128);
    Value* logit = blocks.linear(blocks.layer_norm(input("condition", 64)), 128);
    builder.graph().add_output("update", update);
    expect_conforms_in(1, blocks.finish(builder.mul(update, builder.pointwise(kSigmoid, {logit}))));
  }
}

// As under autocast, where the residual has more bits than the matmuls and must keep them. The
// update is far smaller than it, and is all that is compared.
CONFORMANCE_TEST(HiddenChain, AddsAFloat32ResidualToBFloat16Matmuls) {
  for (const std::int64_t width : {64, 128}) {
    PairBlocks blocks({.width = width, .mask = {}});
    Builder& builder = blocks.builder();
    std::uint64_t seed = 0;
    const auto linear = [&](Value* x, std::int64_t columns, double scale) {
      const std::int64_t depth = x->shape().back().constant();
      return builder.project(x, builder.constant(random_tensor(kBFloat16, {depth, columns}, ++seed,
                                                               scale / std::sqrt(depth))));
    };
    Value* z = builder.cast(blocks.layer_norm(blocks.x()), kBFloat16);
    Value* hidden = builder.mul(builder.pointwise(kSilu, {linear(z, 512, 1)}), linear(z, 512, 1));
    Value* y = builder.add(blocks.x(), builder.cast(linear(hidden, width, 1e-4), kFloat32));
    expect_conforms_in(1, blocks.finish(builder.cast(builder.sub(y, blocks.x()), kBFloat16)));
  }
}

// The last matmul's rows take the steps back out, so every chunk of hidden values counts.
CONFORMANCE_TEST(HiddenChain, AFloat32ScaleFollowsHiddenValuesOfAnySize) {
  constexpr std::int64_t kHidden = 256;
  for (const std::vector<double>& steps :
       {std::vector{1e-22, 1e-20, 1e-21, 1e-19}, std::vector{0.0, 1e20, 1e22, 1e19}}) {
    PairBlocks blocks({.mask = {}});
    Builder& builder = blocks.builder();
    std::vector<double> factors(kHidden);
    Tensor matrix = random_tensor(kFloat32, {kHidden, 32}, 1);
    for (std::int64_t k = 0; k < kHidden; ++k) factors[k] = steps[k / 64];
    for (std::int64_t i = 0; i < matrix.size(); ++i) {
      set_real(matrix, i, real_at(matrix, i) / std::max(factors[i / 32], steps[1] / 100));
    }
    Value* hidden = builder.mul(gated_hidden(blocks, kHidden),
                                builder.constant(tensor_of_reals(kFloat32, {kHidden}, factors)));
    expect_conforms_in(1, blocks.finish(builder.project(hidden, builder.constant(matrix))));
  }
}

CONFORMANCE_TEST(HiddenChain, StoresWhatDoesNotFitOrIsWantedElsewhere) {
  expect_conforms_in(2, transition_graph({.width = 160, .hidden = 64, .mask = {}}, kSilu));

  PairBlocks wanted({.type = kBFloat16, .mask = {}});
  Value* hidden = gated_hidden(wanted, 32);
  expect_conforms_in(2, wanted.finish(wanted.builder().add(wanted.linear(hidden, 32), hidden)));

  PairBlocks deep({.mask = {}, .biases = true});
  Value* second = deep.builder().pointwise(kRelu, {deep.linear(gated_hidden(deep, 64), 64)});
  expect_conforms_in(2, deep.finish(deep.linear(second, 32)));
}

}  // namespace
}  // namespace fuseline
