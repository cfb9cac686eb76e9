#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "backends/cuda/execution/graph_cache.h"
#include "backends/executable.h"

namespace fuseline::cuda {

// Where a command puts its work.
struct Queue {
  const Addresses& addresses;
  CUstream stream;
  GraphCache* graphs = nullptr;  // Null to launch every step directly.
  StepObserver* observer = nullptr;
  bool builds_graph = false;

  // Enqueues `steps` recordable steps, as one graph if `graphs` finds them worth it.
  void replay(const GraphKey& key, std::int64_t steps,
              absl::FunctionRef<void(const Queue&)> work) const;
};

}  // namespace fuseline::cuda
