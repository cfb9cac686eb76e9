#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/executable.h"

namespace fuseline {

struct EngineOptions {
  BackendOptions backend;
  std::vector<std::string> outputs;  // Empty for all.
  // Optimises for the target, but runs the result on the reference back end.
  bool reference = false;

  // Where calls run.
  [[nodiscard]] DeviceId device() const {
    return reference ? DeviceId() : backend.passes.target.id();
  }
};

struct CompiledGraph {
  std::shared_ptr<const Graph> graph;  // Optimised.
  std::vector<Tensor> weights;         // For the graph's last inputs; see large_weights.h.
  std::vector<Remark> remarks;
  std::unique_ptr<Executable> executable;
};

// Optimises and lowers a graph that computes no sizes.
CompiledGraph compile_graph(Graph graph, const EngineOptions& options);

// Runs a call on an executable of `device`, wherever its tensors are.
void run_call(Executable& executable, Device device, const Call& call);

bool is_on_gpu(const Tensor& tensor);

}  // namespace fuseline
