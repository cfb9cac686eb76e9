#include "backends/cuda/execution/queue.h"

namespace fuseline::cuda {

void Queue::copy(CUdeviceptr from, CUdeviceptr to, std::int64_t bytes) const {
  if (recorder != nullptr) {
    recorder->add_copy(from, to, bytes);
  } else {
    enqueue_copy(from, to, bytes, stream);
  }
}

void Queue::fill(CUdeviceptr to, std::uint8_t value, std::int64_t bytes) const {
  if (recorder != nullptr) {
    recorder->add_fill(to, value, bytes);
  } else {
    enqueue_fill(to, value, bytes, stream);
  }
}

void Queue::replay(const GraphKey& key, std::int64_t steps,
                   absl::FunctionRef<void(const Queue&)> work) const {
  const std::shared_ptr<LaunchGraph> graph = graphs->graph_for(key, steps);
  const auto record = [&](GraphRecorder& into) {
    work({.addresses = addresses, .stream = stream, .recorder = &into});
  };
  if (graph == nullptr || !graph->launch(stream, record)) work({addresses, stream});
}

}  // namespace fuseline::cuda
