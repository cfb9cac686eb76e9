#include "backends/cuda/execution/queue.h"

namespace fuseline::cuda {

void Queue::replay(const GraphKey& key, std::int64_t steps,
                   absl::FunctionRef<void(const Queue&)> work) const {
  const std::shared_ptr<LaunchGraph> graph = graphs->graph_for(key, steps);
  const auto record = [&](CUstream captured) {
    work({.addresses = addresses, .stream = captured, .builds_graph = true});
  };
  if (graph == nullptr || !graph->launch(stream, record)) work({addresses, stream});
}

}  // namespace fuseline::cuda
