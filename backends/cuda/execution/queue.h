#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "backends/cuda/execution/graph_cache.h"
#include "backends/executable.h"

namespace fuseline::cuda {

// Where a command puts its work: on a stream, or in a graph that is being built.
struct Queue {
  const Addresses& addresses;
  CUstream stream;
  GraphCache* graphs = nullptr;  // Null to launch every step directly.
  StepObserver* observer = nullptr;
  GraphRecorder* recorder = nullptr;  // Takes the stream's place. Only kernels, copies and fills.

  void copy(CUdeviceptr from, CUdeviceptr to, std::int64_t bytes) const;
  void fill(CUdeviceptr to, std::uint8_t value, std::int64_t bytes) const;

  // Enqueues `steps` recordable steps, as one graph if `graphs` finds them worth it.
  void replay(const GraphKey& key, std::int64_t steps,
              absl::FunctionRef<void(const Queue&)> work) const;
};

}  // namespace fuseline::cuda
