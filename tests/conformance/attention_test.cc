#include "tests/support/attention_graphs.h"
#include "tests/support/conformance.h"
#include "tests/support/live_weights.h"
#include "tests/support/pair_blocks.h"

namespace fuseline {
namespace {

using enum ElementType;
using Scale = AttentionForm::Scale;
using Bias = AttentionForm::Bias;
using Mask = AttentionForm::Mask;
using Causal = AttentionForm::Causal;

void expect_attention_conforms(const AttentionForm& form) {
  expect_conforms(attention_graph(form),
                  {attention_sizes(2, 3, 21, 40), attention_sizes(1, 1, 70, 131)});
}

CONFORMANCE_TEST(Attention, TheScaleStandsAnywhere) {
  expect_attention_conforms({.scale = Scale::kOnQueries});
  expect_attention_conforms({.type = kFloat16, .width = 64, .scale = Scale::kOnKeys});
}

CONFORMANCE_TEST(Attention, ABiasInEachLayout) {
  expect_attention_conforms({.type = kBFloat16, .bias = Bias::kAlongKeys, .mask = Mask::kAdded});
  expect_attention_conforms({.type = kFloat16, .bias = Bias::kAlongQueries, .has_gate = true});
  expect_attention_conforms({.width = 24, .bias = Bias::kHeadsLast, .has_gate = true});
}

CONFORMANCE_TEST(Attention, MasksThatReplaceScores) {
  expect_attention_conforms({.type = kBFloat16, .bias = Bias::kAlongKeys, .mask = Mask::kSelected});
  expect_attention_conforms({.type = kFloat16, .bias = Bias::kAlongKeys, .mask = Mask::kFilled});
}

CONFORMANCE_TEST(Attention, CausalMasksAndGroupedHeads) {
  expect_attention_conforms(
      {.type = kFloat16, .width = 64, .group = 2, .causal = Causal::kSelected});
  expect_attention_conforms({.group = 3, .causal = Causal::kAddedLowest});
}

CONFORMANCE_TEST(Attention, AnyFunctionOfTheScores) {
  expect_attention_conforms({.mask = Mask::kFilled, .caps_scores = true, .spread = 3});
}

CONFORMANCE_TEST(Attention, OddWidths) {
  expect_attention_conforms({.width = 5, .value_width = 12});
  expect_attention_conforms({.type = kBFloat16, .width = 20, .bias = Bias::kAlongKeys});
}

// With one or two keys, some rows are wholly masked.
CONFORMANCE_TEST(Attention, FewKeysOrQueries) {
  const std::vector sizes = {attention_sizes(2, 9, 3, 1), attention_sizes(2, 9, 1, 2),
                             attention_sizes(1, 2, 0, 5), attention_sizes(1, 2, 5, 0)};
  for (const ElementType type : {kFloat32, kBFloat16}) {
    expect_conforms(attention_graph({.type = type,
                                     .bias = Bias::kAlongKeys,
                                     .mask = Mask::kSelected,
                                     .zeroes_blind_queries = true}),
                    sizes);
    expect_conforms(attention_graph({.type = type, .bias = Bias::kAlongKeys, .mask = Mask::kAdded}),
                    sizes);
  }
}

CONFORMANCE_TEST(Attention, AQueryThatSeesNothingIsNanUnlessTheModelSaysOtherwise) {
  expect_conforms(
      attention_graph({.type = kBFloat16, .bias = Bias::kAlongKeys, .mask = Mask::kSelected}),
      {attention_sizes(2, 9, 3, 1)}, {.allow_nan = true});
}

CONFORMANCE_TEST(Attention, TriangleModules) {
  const std::vector<InputSpec> sizes = {{.sizes = {{"batch", 2}, {"n", 9}}},
                                        {.sizes = {{"batch", 1}, {"n", 20}}}};
  for (const bool incoming : {false, true}) {
    expect_conforms(triangle_attention_graph({.mask = kBool, .incoming = incoming, .biases = true}),
                    sizes);
    const Graph narrow = triangle_attention_graph(
        {.type = kBFloat16, .width = 64, .hidden = 64, .mask = kBool, .incoming = incoming});
    expect_conforms(narrow, sizes);
    expect_conforms_live(narrow, sizes);
  }
}

}  // namespace
}  // namespace fuseline
