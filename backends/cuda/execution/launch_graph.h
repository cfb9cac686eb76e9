// CUDA graphs, captured from a stream of a green context. While a stream of the primary context is
// being captured, any thread's cudaDeviceSynchronize fails.
#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backends/cuda/driver/driver.h"

namespace fuseline::cuda {

// The allocations that a graph copies or fills. A kernel holds only an address, but such a node is
// tied to the allocation. Once that has been freed, a launch crashes under compute-sanitizer, even
// if a new allocation has the same address.
class CopiedMemory {
 public:
  CopiedMemory() = default;
  explicit CopiedMemory(CUgraph graph);

  // Notes which allocations have those addresses now, and returns whether any is another.
  bool refresh();

 private:
  struct Allocation {
    CUdeviceptr address;
    std::uint64_t id;
  };

  void add(CUdeviceptr address);

  std::vector<Allocation> allocations_;
};

// Comes before the GPU's first graph. It may wait for the device, which building a graph must not.
void open_capture_stream();

// One piece of work on fixed addresses, built by its first launch. Thread-safe.
class LaunchGraph {
 public:
  // Enqueues the work on the given stream, and on no other.
  using Record = absl::FunctionRef<void(CUstream)>;

  // The launches that pay for building a graph, roughly.
  static constexpr int kWorthABuild = 16;

  // False if the caller must launch the work itself: for a while after the graph could not be
  // built, or after memory that it copies or fills was allocated anew.
  [[nodiscard]] bool launch(CUstream stream, Record record);

 private:
  void build(Record record);

  std::mutex mutex_;
  Owned<CUgraphExec> graph_;
  CopiedMemory copied_;
  int launches_before_build_ = 0;
};

}  // namespace fuseline::cuda
