#include "models.h"

#include <cmath>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#include "fuseline/graph_builder.h"

namespace examples {
namespace {

using fuseline::ElementType;
using Value = fuseline::GraphBuilder::Value;

class Network : public fuseline::GraphBuilder {
 public:
  // Normal, with a variance of 1 / fan_in.
  Value weight(const std::vector<std::int64_t>& shape, std::int64_t fan_in = 1) {
    std::vector<float> values(
        std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()));
    std::normal_distribution<float> normal(0, 1 / std::sqrt(static_cast<float>(fan_in)));
    for (float& value : values) value = normal(generator_);
    return constant(fuseline::Tensor::borrow(values.data(), shape));
  }

  Value layer_norm(const Value& x, std::int64_t width) {
    return node("LayerNormalization", {x, weight({width}), weight({width})});
  }

  Value linear(const Value& x, std::int64_t from, std::int64_t to) {
    return node("MatMul", {x, weight({from, to}, from)});
  }

  Value mul(const Value& a, const Value& b) { return node("Mul", {a, b}); }

 private:
  std::mt19937 generator_;
};

}  // namespace

absl::StatusOr<fuseline::Model> triangle_block(std::int64_t width, std::int64_t hidden) {
  Network net;
  const Value x = net.input("x", ElementType::kFloat32, {"batch", "n", "n", width});
  const Value mask = net.input("mask", ElementType::kFloat32, {"batch", "n", "n"});
  const Value pair_mask = net.node("Unsqueeze", {mask, net.integers({-1})});
  const Value z = net.layer_norm(x, width);
  const auto gated = [&](const Value& value) {
    return net.mul(value, net.node("Sigmoid", {net.linear(z, width, hidden)}));
  };
  const Value a = net.mul(gated(net.linear(z, width, hidden)), pair_mask);
  const Value b = net.mul(gated(net.linear(z, width, hidden)), pair_mask);
  const Value t = net.node("Einsum", {a, b}, {{"equation", "bikh,bjkh->bijh"}});
  net.output("y", net.linear(gated(net.layer_norm(t, hidden)), hidden, width));
  return net.build();
}

absl::StatusOr<fuseline::Model> lstm_classifier(std::int64_t width, std::int64_t hidden, int layers,
                                                std::int64_t classes) {
  Network net;
  Value sequence = net.input("x", ElementType::kFloat32, {"steps", "batch", width});
  for (int layer = 0; layer < layers; ++layer) {
    const std::int64_t from = layer == 0 ? width : hidden;
    const Value w = net.weight({1, 4 * hidden, from}, from);
    const Value r = net.weight({1, 4 * hidden, hidden}, hidden);
    const Value bias = net.weight({1, 8 * hidden}, hidden);
    const Value states = net.node("LSTM", {sequence, w, r, bias}, {{"hidden_size", hidden}});
    sequence = net.node("Squeeze", {states, net.integers({1})});
  }
  std::int64_t last = -1;
  const Value last_step =
      net.node("Gather", {sequence, net.constant(fuseline::Tensor::borrow(&last, {}))});
  const Value logits = net.linear(last_step, hidden, classes);
  net.output("y", net.node("Add", {logits, net.weight({classes}, hidden)}));
  return net.build();
}

}  // namespace examples
