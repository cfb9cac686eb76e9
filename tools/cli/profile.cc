#include "tools/cli/profile.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "absl/strings/str_join.h"
#include "backends/device.h"
#include "ops/builder.h"
#include "ops/contract.h"
#include "ops/fused/fusion.h"
#include "ops/recurrent.h"
#include "ops/source.h"
#include "ops/window.h"
#include "runtime/engine.h"
#include "tools/cli/timing.h"
#include "tools/dump/dump.h"

namespace fuseline::cli {
namespace {

double multiply_adds(const Node& node, const Sizes& sizes) {
  const auto size = [&](const Dim& dim) { return static_cast<double>(dim.evaluate(sizes)); };
  const auto elements = [&](const Value* value) { return size(element_count(value->shape())); };
  if (const auto* product = node.as<Contract>()) {
    double count = elements(node.result());
    for (const char letter : product->summed()) {
      count *= size(node.operand(0)->shape()[product->lhs.find(letter)]);
    }
    return count;
  }
  if (const auto* convolution = node.as<Convolution>()) {
    return elements(convolution->transposed ? node.operand(0) : node.result()) *
           size(element_count(std::span(node.operand(1)->shape()).subspan(1)));
  }
  if (node.as<Recurrent>() != nullptr) {
    return size(element_count(std::span(node.operand(Recurrent::kInput)->shape()).first(2))) *
           (elements(node.operand(Recurrent::kInputWeights)) +
            elements(node.operand(Recurrent::kStateWeights)));
  }
  const auto sum_over = [&](const Graph& graph) {
    double count = 0;
    for (const Node* inner : graph.nodes()) count += multiply_adds(*inner, sizes);
    return count;
  };
  if (const auto* fusion = node.as<Fusion>()) return sum_over(*fusion->body);
  return node.op().has_expansion() ? sum_over(expansion_of(node)) : 0;
}

std::int64_t bytes_touched(const Node& node, const Sizes& sizes) {
  Dim bytes = 0;
  for (const Value* operand : std::set(node.operands().begin(), node.operands().end())) {
    bytes = bytes + operand->type().bytes();
  }
  for (const Value* result : node.results()) {
    if (result->is_used()) bytes = bytes + result->type().bytes();
  }
  if (const auto* fusion = node.as<Fusion>()) {
    for (const Node* inner : fusion->body->nodes()) {
      if (inner->as<Constant>() != nullptr) bytes = bytes + inner->result()->type().bytes();
    }
  }
  return bytes.evaluate(sizes);
}

std::string actions_of(const PlanSummary& plan) {
  std::vector<std::string> actions;
  for (const PlanSummary::Step& step : plan.steps) {
    if (std::ranges::count(actions, step.action) == 0) actions.push_back(step.action);
  }
  return absl::StrJoin(actions, ", ");
}

class NodeProfiler {
 public:
  NodeProfiler(const Binding& binding, const BackendOptions& options, const Tensors& inputs,
               double seconds)
      : sizes_(binding.sizes), options_(options), seconds_(seconds) {
    const Graph& graph = *binding.variant->graph;
    for (const Value* input : graph.inputs()) {
      const std::size_t i = input->index();
      live_[input] = {i < inputs.size() ? copy_of(inputs.at(graph.input_names()[i]), device())
                                        : binding.variant->weights.at(i - inputs.size()),
                      input->users().size()};
    }
  }

  // Nodes must come in the graph's order.
  NodeProfile run(const Node& node, bool timed) {
    const auto alone = std::make_shared<Graph>();
    std::vector<Tensor> inputs;
    Values operands;
    for (const Value* operand : node.operands()) {
      if (constant_of(operand) != nullptr) {
        operands.push_back(alone->add(operand->producer()->op(), {})->result());
      } else {
        operands.push_back(alone->add_input("operand", operand->type()));
        inputs.push_back(take(operand));
      }
    }
    const Node* copy = alone->add(node.op(), operands, node.name());
    std::vector<Tensor> outputs;
    for (const Value* result : node.results()) {
      if (!result->is_used()) continue;
      alone->add_output("result", copy->result(result->index()));
      outputs.push_back(
          allocate_tensor(result->element(), evaluate(result->shape(), sizes_), device()));
      live_[result] = {outputs.back(), result->users().size()};
    }

    const std::unique_ptr<Executable> executable = make_executable(alone, options_);
    const auto call = [&] { run_call(*executable, device(), {sizes_, inputs, outputs, Stream()}); };
    if (!timed) {
      call();
      return {};
    }
    return {describe_node(node), actions_of(executable->describe(sizes_)),
            median_of(time_calls(call, device(), seconds_)), bytes_touched(node, sizes_),
            2 * multiply_adds(node, sizes_)};
  }

 private:
  struct Live {
    Tensor tensor;
    std::size_t uses_left;
  };

  [[nodiscard]] Device device() const { return options_.passes.target.device; }

  Tensor take(const Value* value) {
    Tensor tensor = live_.at(value).tensor;
    if (--live_.at(value).uses_left == 0) live_.erase(value);
    return tensor;
  }

  const Sizes& sizes_;
  const BackendOptions& options_;
  double seconds_;
  std::unordered_map<const Value*, Live> live_;
};

}  // namespace

std::vector<NodeProfile> profile_nodes(const GraphSource& source, const EngineOptions& options,
                                       const Tensors& inputs, double seconds) {
  const std::shared_ptr<const Binding> binding = Engine(source, options).bind(inputs);
  const std::vector<Node*>& nodes = binding->variant->graph->nodes();
  const auto runs = [](const Node* node) { return !is_free(*node); };
  NodeProfiler profiler(*binding, options.backend, inputs,
                        seconds / static_cast<double>(std::ranges::count_if(nodes, runs) + 1));
  std::vector<NodeProfile> profiles;
  for (const Node* node : nodes) {
    if (node->as<Constant>() != nullptr) continue;
    NodeProfile profile = profiler.run(*node, runs(node));
    if (runs(node)) profiles.push_back(std::move(profile));
  }
  return profiles;
}

}  // namespace fuseline::cli
