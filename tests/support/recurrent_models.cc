#include "tests/support/recurrent_models.h"

#include <cmath>

#include "graph/host_tensor.h"

namespace fuseline {
namespace {

class StackWriter {
 public:
  using Handle = GraphBuilder::Value;

  explicit StackWriter(const StackModel& spec) : spec_(spec) {}

  Model write() {
    Handle x = spec_.batch_first
                   ? swap_axes(graph_.input("x", spec_.element, {"batch", "steps", spec_.inputs}))
                   : graph_.input("x", spec_.element, {"steps", "batch", spec_.inputs});
    for (int i = 0; i < states_ && spec_.has_states; ++i) {
      initial_.push_back(graph_.input(i == 0 ? "h0" : "c0", spec_.element,
                                      {spec_.layers * sides_, "batch", spec_.hidden}));
    }
    if (spec_.has_lengths) lengths_ = graph_.input("lengths", ElementType::kInt32, {"batch"});
    for (int layer = 0; layer < spec_.layers; ++layer) x = write_layer(x, layer);
    if (spec_.batch_first) x = swap_axes(x);

    if (spec_.head > 0) graph_.output("y", write_head(x));
    graph_.output("sequence", x);
    for (int i = 0; i < states_; ++i) {
      graph_.output(i == 0 ? "hn" : "cn", graph_.node("Concat", finals_[i], {{"axis", 0}}));
    }
    return value_or_throw(graph_.build());
  }

 private:
  Handle swap_axes(const Handle& x) { return graph_.node("Transpose", {x}, {{"perm", {1, 0, 2}}}); }

  Tensor random_weights(const Extents& shape, double gain) {
    return random_tensor(spec_.element, shape, ++seed_, gain / std::sqrt(shape.back()));
  }

  Handle weights(const Extents& shape, double gain) { return add(random_weights(shape, gain)); }

  Handle bias(std::int64_t rows) {
    const Tensor values = random_weights({sides_, 2 * rows}, std::sqrt(rows) / 2);
    for (std::int64_t side = 0; spec_.has_long_memory && side < sides_; ++side) {
      for (std::int64_t unit = 0; unit < spec_.hidden; unit += 8) {
        const std::int64_t first_gate = side * 2 * rows + unit;
        const auto memory = static_cast<double>(3 + unit / 8 % 5);
        // An LSTM that admitted more than it forgot would be chaotic.
        set_real(values, first_gate, spec_.op == "LSTM" ? -memory : memory);
        if (spec_.op == "LSTM") set_real(values, first_gate + 2 * spec_.hidden, memory);
      }
    }
    return add(values);
  }

  Handle add(const Tensor& weights) {
    Handle values = graph_.constant(weights);
    if (!spec_.weights_are_inputs) return values;
    return graph_.node(
        "Mul",
        {values, graph_.node("Cos", {graph_.input(absl::StrCat("w", seed_), spec_.element, {1})})});
  }

  Handle write_layer(const Handle& x, int layer) {
    const std::int64_t rows = spec_.hidden * (spec_.op == "LSTM" ? 4 : spec_.op == "GRU" ? 3 : 1);
    std::vector<Handle> inputs = {
        x, weights({sides_, rows, layer == 0 ? spec_.inputs : sides_ * spec_.hidden}, 1.5),
        weights({sides_, rows, spec_.hidden}, 0.9), spec_.has_bias ? bias(rows) : Handle(),
        lengths_};
    for (const Handle& state : initial_) {
      inputs.push_back(graph_.node("Slice", {state, graph_.integers({layer * sides_}),
                                             graph_.integers({(layer + 1) * sides_})}));
    }
    if (spec_.has_peepholes) {
      inputs.resize(7);
      inputs.push_back(weights({sides_, 3 * spec_.hidden}, 3));
    }
    std::vector<GraphBuilder::Attribute> attributes = spec_.attributes;
    if (spec_.op == "GRU" && attributes.empty()) attributes.emplace_back("linear_before_reset", 1);
    attributes.emplace_back("direction", spec_.direction);
    attributes.emplace_back("hidden_size", spec_.hidden);

    const std::vector<Handle> outputs =
        graph_.node_with_outputs(1 + states_, spec_.op, inputs, attributes);
    for (int i = 0; i < states_; ++i) finals_[i].push_back(outputs[1 + i]);
    if (sides_ == 1) return graph_.node("Squeeze", {outputs[0], graph_.integers({1})});
    const Handle sides_last = graph_.node("Transpose", {outputs[0]}, {{"perm", {0, 2, 1, 3}}});
    return graph_.node("Reshape", {sides_last, graph_.integers({0, 0, sides_ * spec_.hidden})});
  }

  Handle write_head(const Handle& sequence) {
    const Handle last = graph_.constant(tensor_of_integers(ElementType::kInt64, {}, Extents{-1}));
    const Handle step =
        graph_.node("Gather", {sequence, last}, {{"axis", spec_.batch_first ? 1 : 0}});
    return graph_.node(
        "Gemm", {step, weights({spec_.head, sides_ * spec_.hidden}, 2), weights({spec_.head}, 0.5)},
        {{"transB", 1}});
  }

  const StackModel& spec_;
  const std::int64_t sides_ = spec_.direction == "bidirectional" ? 2 : 1;
  const int states_ = spec_.op == "LSTM" ? 2 : 1;
  GraphBuilder graph_;
  std::uint64_t seed_ = 0;
  Handle lengths_;
  std::vector<Handle> initial_;
  std::vector<std::vector<Handle>> finals_ = {{}, {}};
};

}  // namespace

Model StackModel::build() const { return StackWriter(*this).write(); }

}  // namespace fuseline
