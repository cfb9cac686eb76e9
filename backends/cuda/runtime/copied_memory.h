#pragma once

#include <cstdint>
#include <vector>

#include "backends/cuda/driver.h"

namespace fuseline::cuda {

// The allocations that a graph copies or fills, libraries' work included. A kernel holds only an
// address, but such a node is tied to the allocation. Once that has been freed, a launch crashes
// under compute-sanitizer, even if a new allocation has the same address.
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

}  // namespace fuseline::cuda
