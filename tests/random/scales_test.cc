// Fused blocks and recurrent stacks whose inputs, biases, matrices and masks range over many
// decades. `fast` must be right wherever TF32 is.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <random>

#include "graph/host_tensor.h"
#include "ops/contract.h"
#include "runtime/engine.h"
#include "tests/support/attention_graphs.h"
#include "tests/support/conformance.h"
#include "tests/support/live_weights.h"
#include "tests/support/pair_blocks.h"
#include "tests/support/recurrent_models.h"
#include "tools/conformance/compare.h"

namespace fuseline {
namespace {

constexpr int kDraws = 48;

// A copy of `tensor` in which each element x is `change(x, index)`.
template <class Change>
Tensor changed(const Tensor& tensor, Change change) {
  std::vector<double> values = reals_of(tensor);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = change(values[i], i);
  return tensor_of_reals(tensor.type(), tensor.shape(), values);
}

class ScaleDraw {
 public:
  explicit ScaleDraw(int seed) : random_(seed) {}

  double decades(int least, int most) { return std::pow(10, least + (most - least) * uniform()); }

  Tensor input(const Tensor& x, int least, int most) {
    const auto width = static_cast<std::size_t>(x.shape().back());
    const double all = decades(least, most);
    const std::size_t stamp = one_in(4) ? random_() % width : width;
    const bool by_row = one_in(4);
    double row = all;
    return changed(x, [&](double value, std::size_t i) {
      if (by_row && i % width == 0) row = decades(least, most);
      return value * row * (i % width == stamp ? 1e3 : 1);
    });
  }

  Tensor mask(const Tensor& mask) {
    const auto side = static_cast<std::int64_t>(mask.shape().back());
    const double all = decades(-6, 6);
    const double nearest = decades(-9, -2);
    const int kind = static_cast<int>(random_() % 5);
    return changed(mask, [&](double value, std::size_t i) {
      const auto at = static_cast<std::int64_t>(i);
      const auto distance = static_cast<double>(std::abs(at / side % side - at % side));
      if (kind == 0) return 1 / (distance + nearest);
      if (kind == 1) return all * std::exp(-distance * distance);
      if (kind == 2) return decades(-6, 6);
      return value < -1 ? 0 : kind == 3 ? all : 1;
    });
  }

  Tensor weight(const Tensor& weight, bool has_biases) {
    if (weight.size() > weight.shape().back()) return one_in(6) ? scaled(weight, -5, 5) : weight;
    if (one_in(5)) return scaled(weight, -5, 3);
    const double shift = has_biases && one_in(4) ? -25 * uniform() : 0;
    return changed(weight, [&](double value, std::size_t) { return value + shift; });
  }

 private:
  bool one_in(unsigned odds) { return random_() % odds == 0; }
  double uniform() { return std::ldexp(static_cast<double>(random_() >> 11), -53); }
  Tensor scaled(const Tensor& tensor, int least, int most) {
    const double factor = decades(least, most);
    return changed(tensor, [&](double value, std::size_t) { return value * factor; });
  }

  std::mt19937_64 random_;
};

// Whether errors of TF32's size in the inputs leave the results well within the tolerance. Where
// they do not, the model is at fault.
bool is_well_conditioned(Engine& exact, const Tensors& inputs) {
  const Tensors expected = exact.run(inputs);
  std::mt19937_64 random(inputs.size());
  for (int trial = 0; trial < 2; ++trial) {
    Tensors rounded = inputs;
    for (auto& [name, tensor] : rounded) {
      tensor = changed(tensor, [&](double value, std::size_t) {
        return value * (random() % 2 == 0 ? 1 + 0x1p-11 : 1 - 0x1p-11);
      });
    }
    if (compare(exact.run(rounded), expected, {}).error > 5e-3) return false;
  }
  return true;
}

// `graph` with the operands of its matmuls rounded to TF32, by Veltkamp's splitting. Each `dither`
// gives other rounding errors of the same size.
Graph with_tf32_operands(const Graph& graph, double dither) {
  Graph copy = graph.clone();
  Builder builder(copy);
  const auto number = [&](double value) { return builder.scalar(ElementType::kFloat32, value); };
  for (Node* node : std::vector(copy.nodes())) {
    for (int i = 0; node->as<Contract>() != nullptr && i < 2; ++i) {
      Value* x = builder.mul(node->operand(i), number(dither));
      Value* spread = builder.mul(x, number(0x1p13 + 1));
      Value* rounded = builder.sub(spread, builder.sub(spread, x));
      copy.set_operand(node, i, builder.div(rounded, number(dither)));
    }
  }
  copy.tidy();
  return copy;
}

// `graph` with what its LayerNorms read as its only outputs.
Graph norm_operands_of(const Graph& graph) {
  Graph copy = graph.clone();
  copy.keep_outputs({});
  for (const Node* node : copy.nodes()) {
    if (node->as<Normalize>() == nullptr) continue;
    copy.add_output(absl::StrCat("y", copy.outputs().size()), node->operand(0));
  }
  copy.tidy();
  return copy;
}

// The reference computes a variance in float64, and so does not overflow where TF32 would.
bool squares_fit_float32(const Tensors& tensors) {
  return std::ranges::all_of(tensors, [](const auto& entry) {
    return std::ranges::all_of(reals_of(entry.second), [](double x) { return std::abs(x) < 1e18; });
  });
}

// `draw` gives the inputs for a seed, the weights among them.
void expect_right_at_all_scales(const Graph& graph, const std::function<Tensors(int seed)>& draw) {
  const GraphSource source = source_of(graph);
  Engine exact(source, CheckOptions().baseline);
  Engine norm_operands(source_of(norm_operands_of(graph)), CheckOptions().baseline);
  // Errors in the inputs miss some faults of the model: what all keys have in common cancels in a
  // softmax, but their rounding does not. Whether that tips a near tie is chance, so it is
  // repeated.
  std::deque<Engine> in_tf32;
  for (int trial = 0; trial < 8; ++trial) {
    in_tf32.emplace_back(source_of(with_tf32_operands(graph, 1 + 0.037 * trial)),
                         CheckOptions().baseline);
  }
  std::vector<DataSet> data_sets;
  for (int seed = 0; seed < as_time_allows(kDraws, 4); ++seed) {
    Tensors inputs = draw(seed);
    if (!squares_fit_float32(norm_operands.run(inputs)) || !is_well_conditioned(exact, inputs))
      continue;
    const Tensors expected = exact.run(inputs);
    const auto errs = [&](Engine& one) {
      return compare(one.run(inputs), expected, {}).error > 5e-3;
    };
    if (std::ranges::any_of(in_tf32, errs)) continue;
    data_sets.push_back({absl::StrCat("seed ", seed), std::move(inputs), {}});
  }
  EXPECT_GE(std::ssize(data_sets), as_time_allows(kDraws / 2, 1));

  std::vector<Configuration> configurations = configurations_of_test();
  std::erase_if(configurations, [](const Configuration& one) {
    const PassOptions& passes = one.options.backend.passes;
    return passes.target.device != Device::kCuda || !passes.fusion ||
           passes.precision != Precision::kFast;
  });
  // One call for each draw: the harness's own second sample might be ill-conditioned.
  for (Configuration& one : configurations) one.is_for_sanitizer = true;
  expect_passed(check_case(source, data_sets, configurations));
}

// Without `shifts`, nothing is added to a LayerNorm, so a tiny input gives a tiny result.
void expect_block_is_right(const Graph& graph, bool shifts) {
  const LiveGraph live(graph);
  expect_right_at_all_scales(live.graph, [&](int seed) {
    ScaleDraw draw(seed);
    Tensors inputs = make_inputs(source_of(graph), {.sizes = {{"batch", 1}, {"n", 9}}}, seed);
    inputs["x"] = draw.input(inputs["x"], -14, 10);
    if (inputs.contains("mask")) inputs["mask"] = draw.mask(inputs["mask"]);
    for (const Value* input : live.graph.inputs()) {
      if (!input->is_weight_input()) continue;
      const std::string& name = live.graph.input_names()[input->index()];
      const bool is_added = is_pointwise(input->users().front()->result(), PointwiseKind::kAdd);
      inputs[name] = is_added && !shifts
                         ? changed(live.weights.at(name), [](double, std::size_t) { return 0; })
                         : draw.weight(live.weights.at(name), is_added);
    }
    return inputs;
  });
}

CONFORMANCE_TEST(Scales, TriangleWithBiases) {
  expect_block_is_right(triangle_graph({.hidden = 64, .biases = true}), true);
}

CONFORMANCE_TEST(Scales, TriangleWithoutBiases) {
  expect_block_is_right(triangle_graph({.incoming = true}), false);
}

// Without the residual, which would hide the block's own result.
CONFORMANCE_TEST(Scales, Transition) {
  PairBlocks blocks({.mask = std::nullopt, .biases = true});
  Builder& builder = blocks.builder();
  Value* z = blocks.layer_norm(blocks.x());
  Value* gate = builder.pointwise(PointwiseKind::kSilu, {blocks.linear(z, 128)});
  Value* hidden = builder.mul(gate, blocks.linear(z, 128));
  Value* matrix = builder.constant(random_tensor(ElementType::kFloat32, {128, 32}, 1));
  const Graph graph = blocks.finish(builder.project(hidden, matrix));
  for (const bool shifts : {true, false}) expect_block_is_right(graph, shifts);
}

// Likewise without the residual.
CONFORMANCE_TEST(Scales, TriangleAttention) {
  for (const bool shifts : {true, false}) {
    PairBlocks blocks({.hidden = 64, .mask = std::nullopt, .incoming = shifts, .biases = true});
    expect_block_is_right(blocks.finish(blocks.attention(blocks.x())->source(1)), shifts);
  }
}

// The queries and keys trade scales, so that their products stay well-conditioned.
CONFORMANCE_TEST(Scales, AttentionOnItsOwn) {
  const Graph graph = attention_graph({.bias = AttentionForm::Bias::kAlongKeys, .has_gate = true});
  expect_right_at_all_scales(graph, [&](int seed) {
    ScaleDraw draw(seed);
    Tensors inputs = make_inputs(source_of(graph), attention_sizes(1, 2, 9, 20), seed);
    const double trade = draw.decades(-12, 12);
    inputs["q"] = changed(inputs["q"], [&](double value, std::size_t) { return value * trade; });
    inputs["k"] = changed(inputs["k"], [&](double value, std::size_t) { return value / trade; });
    inputs["v"] = draw.input(inputs["v"], -14, 10);
    inputs["gate"] = draw.input(inputs["gate"], -10, 6);
    return inputs;
  });
}

CONFORMANCE_TEST(Scales, RecurrentStacks) {
  for (const char* op : {"LSTM", "GRU"}) {
    const Graph graph = import_graph(StackModel{.op = op, .has_states = false}.build());
    const LiveGraph live(graph);
    expect_right_at_all_scales(live.graph, [&](int seed) {
      ScaleDraw draw(seed);
      Tensors inputs = make_inputs(source_of(graph), sequences(2, 4), seed);
      inputs["x"] = draw.input(inputs["x"], -12, 3);
      for (const auto& [name, weight] : live.weights) inputs[name] = draw.weight(weight, false);
      return inputs;
    });
  }
}

}  // namespace
}  // namespace fuseline
