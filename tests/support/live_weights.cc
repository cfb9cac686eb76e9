#include "tests/support/live_weights.h"

#include "ops/builder.h"
#include "ops/contract.h"
#include "ops/recurrent.h"
#include "ops/source.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

class WeightLifter {
 public:
  WeightLifter(LiveGraph& live, const WeightStorage& storage) : live_(live), storage_(storage) {}

  void lift_operand(Node* node, int index) {
    Value* constant = node->operand(index);
    const Tensor* data = constant_of(constant);
    if (data == nullptr || !is_real(data->type()) || data->size() < 2) return;
    const auto* layer = node->as<Recurrent>();
    Value* lifted = nullptr;
    if (storage_.as_torch && node->as<Contract>() != nullptr && constant->rank() == 2) {
      lifted = builder_.transpose(parameter(builder_.transpose(constant, {1, 0})), {1, 0});
    } else if (storage_.as_torch && layer != nullptr && index >= Recurrent::kInputWeights &&
               index <= Recurrent::kBias) {
      lifted = gate_parameters(constant, *layer, index == Recurrent::kBias ? 2 : 1);
    } else {
      lifted = parameter(constant);
    }
    live_.graph.set_operand(node, index, lifted);
  }

 private:
  Value* parameter(Value* constant) {
    const ElementType type = constant->element();
    if (storage_.is_mixed && is_half(type))
      constant = builder_.cast(constant, ElementType::kFloat32);
    // Equal constants share their memory, and so their parameter.
    Value*& input = inputs_[{constant_of(constant)->data(), constant->type().to_string()}];
    if (input == nullptr) {
      const std::string name = absl::StrCat("weight", live_.weights.size());
      live_.weights[name] = *constant_of(constant);
      input = live_.graph.add_weight(name, constant->type());
    }
    return builder_.cast(input, type);
  }

  // One parameter for each direction, or `sets` of them.
  Value* gate_parameters(Value* constant, const Recurrent& op, int sets) {
    using Order = std::vector<int>;
    const Order stored = op.cell == Cell::kLstm  ? Order{0, 2, 3, 1}
                         : op.cell == Cell::kGru ? Order{1, 0, 2}
                                                 : Order{0};
    const std::int64_t hidden = constant->shape()[1].constant() / sets / std::ssize(stored);
    Shape shape(constant->shape().begin() + 1, constant->shape().end());
    shape[0] = shape[0] * op.directions();
    Value* rows = builder_.reshape(constant, shape);
    Values blocks;
    for (int set = 0; set < sets * op.directions(); ++set) {
      Values gates;
      for (const int gate : stored) {
        gates.push_back(
            builder_.slice(rows, 0, (set * std::ssize(stored) + gate) * hidden, hidden));
      }
      Value* kept = parameter(builder_.concat(gates, 0));
      for (int gate = 0; gate < std::ssize(stored); ++gate) {
        const auto place = std::ranges::find(stored, gate) - stored.begin();
        blocks.push_back(builder_.slice(kept, 0, place * hidden, hidden));
      }
    }
    return builder_.reshape(builder_.concat(blocks, 0), constant->shape());
  }

  LiveGraph& live_;
  const WeightStorage& storage_;
  Builder builder_{live_.graph};
  std::map<std::pair<const void*, std::string>, Value*> inputs_;
};

}  // namespace

LiveGraph::LiveGraph(const Graph& original, const WeightStorage& storage)
    : graph(original.clone()) {
  WeightLifter lifter(*this, storage);
  for (Node* node : std::vector(graph.nodes())) {
    for (int index = 0; index < std::ssize(node->operands()); ++index) {
      lifter.lift_operand(node, index);
    }
  }
  graph.tidy();
}

Tensors LiveGraph::with_weights(Tensors inputs) const {
  for (const auto& [name, tensor] : weights) inputs[name] = tensor;
  return inputs;
}

void expect_conforms_live(const Graph& graph, std::vector<InputSpec> specs,
                          const WeightStorage& storage, std::source_location where) {
  const LiveGraph live(graph, storage);
  for (InputSpec& spec : specs) spec.values = live.with_weights(std::move(spec.values));
  expect_conforms(live.graph, std::move(specs), {}, where);
}

}  // namespace fuseline
