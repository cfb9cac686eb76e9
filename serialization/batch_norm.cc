#include "fuseline/batch_norm.h"

namespace fuseline {

BatchNormOutputs add_training_batch_norm(GraphBuilder& graph, const BatchNormInputs& inputs,
                                         const BatchNormOptions& options) {
  using Value = GraphBuilder::Value;
  const auto train = [&](const Value& variance) {
    const std::vector<Value> results = graph.node_with_outputs(
        3, "BatchNormalization",
        {inputs.x, inputs.scale, inputs.bias, inputs.running_mean, variance},
        {{"training_mode", 1},
         {"epsilon", double{options.epsilon}},
         {"momentum", double{options.momentum}}});
    return BatchNormOutputs{results[0], results[1], results[2]};
  };
  const Value& old = inputs.running_variance;
  if (!options.unbiased_running_variance) return train(old);

  // From a running variance of zero, ONNX's update gives just the batch's share, to be corrected.
  const auto real = [&](const Value& value) {
    constexpr int kOnnxFloat = 1;
    return graph.node("Cast", {value}, {{"to", kOnnxFloat}});
  };
  const auto like_old = [&](const Value& value) { return graph.node("CastLike", {value, old}); };
  BatchNormOutputs outputs =
      train(like_old(graph.node("ConstantOfShape", {graph.node("Shape", {old})})));
  const Value elements = graph.node("Size", {inputs.x});
  const Value correction = graph.node(
      "Div", {real(elements), real(graph.node("Sub", {elements, graph.node("Size", {old})}))});
  float momentum = options.momentum;
  const Value kept = graph.node("Mul", {real(old), graph.constant(Tensor::borrow(&momentum, {}))});
  const Value added = graph.node("Mul", {real(outputs.running_variance), correction});
  outputs.running_variance = like_old(graph.node("Add", {kept, added}));
  return outputs;
}

}  // namespace fuseline
