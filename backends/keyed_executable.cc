#include "backends/keyed_executable.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "ops/control_flow.h"
#include "ops/random.h"

namespace fuseline {
namespace {

// A copy of a graph in which the key is the last input, of the graph and of each region that draws.
class KeyedGraph {
 public:
  explicit KeyedGraph(std::shared_ptr<const Graph> original)
      : original_(std::move(original)), keyed_(with_key_input(*original_, false)) {}

  [[nodiscard]] const std::shared_ptr<const Graph>& graph() const { return keyed_; }

  [[nodiscard]] const Node* original_of(const Node* node) const {
    const auto found = originals_.find(node);
    return found != originals_.end() ? found->second : node;
  }

 private:
  std::shared_ptr<const Graph> with_key_input(const Graph& graph, bool is_loop_body) {
    const auto keyed = std::make_shared<Graph>(graph.clone());
    const std::vector<Node*> copies = keyed->nodes();
    Builder builder(*keyed, "random key");
    Value* key = keyed->add_input("random key", RandomKey::infer({}).front());
    if (is_loop_body) {
      key = builder.add(key, builder.cast(keyed->inputs().front(), ElementType::kUInt64));
    }
    for (std::size_t i = 0; i < copies.size(); ++i) {
      Node* node = copies[i];
      if (draws_random_numbers(*node)) node = give_key(builder, *node, key);
      if (node != nullptr) originals_[node] = graph.nodes()[i];
    }
    keyed->tidy();
    return keyed;
  }

  // Returns the node that takes its place, if any does.
  Node* give_key(Builder& builder, const Node& node, Value* key) {
    Graph& graph = builder.graph();
    if (node.as<RandomKey>() != nullptr) {
      graph.replace_uses(node.result(), key);
      return nullptr;
    }
    Values operands = node.operands();
    operands.push_back(build_hash(builder, key));
    Node* keyed = graph.add(with_keyed_regions(node), std::move(operands), node.name());
    for (Value* result : node.results()) graph.replace_uses(result, keyed->result(result->index()));
    return keyed;
  }

  Op with_keyed_regions(const Node& node) {
    if (const auto* loop = node.as<Loop>()) {
      Loop keyed = *loop;
      keyed.body = with_key_input(*loop->body, true);
      return keyed;
    }
    if (node.as<If>() == nullptr) internal_error(node.op().name(), " holds a random op");
    If keyed = *node.as<If>();
    keyed.then_branch = with_key_input(*keyed.then_branch, false);
    keyed.else_branch = with_key_input(*keyed.else_branch, false);
    return keyed;
  }

  std::unordered_map<const Node*, const Node*> originals_;
  const std::shared_ptr<const Graph> original_;
  const std::shared_ptr<const Graph> keyed_;
};

bool only_enqueues(const Call& call) {
  const auto is_on_host = [](const Tensor& tensor) {
    return tensor.device() == Device::kCpu && tensor.size() > 0;
  };
  return call.stream && std::ranges::none_of(call.inputs, is_on_host) &&
         std::ranges::none_of(call.outputs, is_on_host);
}

class KeyedExecutable final : public Executable {
 public:
  KeyedExecutable(std::shared_ptr<const Graph> graph, MakeExecutable make,
                  std::shared_ptr<RandomKeys> keys, KeyUpload upload)
      : graph_(std::move(graph)),
        keys_(std::move(keys)),
        upload_(std::move(upload)),
        inner_(make(graph_.graph())) {}

  [[nodiscard]] PlanSummary describe(const Sizes& sizes) const override {
    PlanSummary summary = inner_->describe(sizes);
    for (PlanSummary::Step& step : summary.steps) step.node = graph_.original_of(step.node);
    return summary;
  }

  void run(const Call& call) override {
    const auto run_with = [&](const Tensor& key) {
      std::vector<Tensor> inputs(call.inputs.begin(), call.inputs.end());
      inputs.push_back(key);
      Call keyed = call;
      keyed.inputs = inputs;
      inner_->run(keyed);
    };
    if (upload_ && !call.random_key && only_enqueues(call)) {
      upload_(*call.stream, run_with);
    } else {
      RandomKeys::Key key = call.random_key ? *call.random_key : keys_->next();
      run_with(Tensor::borrow(key.data(), {std::ssize(key)}));
    }
  }

  [[nodiscard]] bool enqueues_any_data(const Sizes& sizes) override {
    return inner_->enqueues_any_data(sizes);
  }

 private:
  const KeyedGraph graph_;
  const std::shared_ptr<RandomKeys> keys_;
  const KeyUpload upload_;
  const std::unique_ptr<Executable> inner_;  // Last, as it waits for the work that reads the keys.
};

}  // namespace

std::unique_ptr<Executable> with_random_keys(std::shared_ptr<const Graph> graph,
                                             MakeExecutable make, std::shared_ptr<RandomKeys> keys,
                                             KeyUpload upload) {
  const auto draws = [](const Node* node) { return draws_random_numbers(*node); };
  if (std::ranges::none_of(graph->nodes(), draws)) return make(std::move(graph));
  return std::make_unique<KeyedExecutable>(std::move(graph), make, std::move(keys),
                                           std::move(upload));
}

}  // namespace fuseline
