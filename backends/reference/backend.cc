// The back end that the others are tested against: each op by its plain definition.
#include <utility>

#include "backends/device.h"
#include "backends/keyed_executable.h"
#include "graph/host_tensor.h"
#include "graph/interpret.h"

namespace fuseline {
namespace {

class ReferenceExecutable final : public Executable {
 public:
  explicit ReferenceExecutable(std::shared_ptr<const Graph> graph) : graph_(std::move(graph)) {}

  // There is no arena: each value is allocated on its own.
  [[nodiscard]] PlanSummary describe(const Sizes& /*sizes*/) const override {
    PlanSummary summary;
    for (const Node* node : graph_->nodes()) {
      if (!is_free(*node)) summary.steps.push_back({node, "evaluate", "", Device::kCpu, true});
    }
    return summary;
  }

  void run(const Call& call) override {
    std::vector<Tensor> results = interpret(*graph_, call.inputs, call.sizes);
    // An input that is passed through may be the buffer of another output.
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (graph_->outputs()[i]->producer() != nullptr) continue;
      const Tensor input =
          std::exchange(results[i], host_tensor(results[i].type(), results[i].shape()));
      copy_tensors({&input, 1}, {&results[i], 1});
    }
    copy_tensors(results, call.outputs);
  }

 private:
  std::shared_ptr<const Graph> graph_;
};

}  // namespace

std::unique_ptr<Executable> make_reference_executable(std::shared_ptr<const Graph> graph) {
  const auto make = [](std::shared_ptr<const Graph> keyed) {
    return std::make_unique<ReferenceExecutable>(std::move(keyed));
  };
  return with_random_keys(std::move(graph), make, RandomKeys::repeating());
}

}  // namespace fuseline
