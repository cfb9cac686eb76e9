// CUDA graphs, built node by node. A stream capture would be simpler, and would take in the
// libraries' calls, but while it lasts any thread's cudaDeviceSynchronize fails.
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
  void add(CUdeviceptr address);
  // Notes which allocations have those addresses now, and returns whether any is another.
  bool refresh();

 private:
  struct Allocation {
    CUdeviceptr address;
    std::uint64_t id;
  };

  std::vector<Allocation> allocations_;
};

// Chains work into a graph, in the order that a stream would give it.
class GraphRecorder {
 public:
  GraphRecorder();

  void add_kernel(const CUlaunchConfig& config, CUfunction function, void** arguments);
  void add_copy(CUdeviceptr from, CUdeviceptr to, std::int64_t bytes);
  void add_fill(CUdeviceptr to, std::uint8_t value, std::int64_t bytes);

  [[nodiscard]] Owned<CUgraphExec> instantiate() const;
  [[nodiscard]] const CopiedMemory& copied() const { return copied_; }

 private:
  void append(CUgraphNode node, bool is_kernel, bool is_dependent_launch = false);

  Owned<CUgraph> graph_;
  CUgraphNode last_ = nullptr;
  bool is_last_a_kernel_ = false;
  CopiedMemory copied_;
};

// One piece of work on fixed addresses, built by its first launch. Thread-safe.
class LaunchGraph {
 public:
  using Record = absl::FunctionRef<void(GraphRecorder&)>;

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
