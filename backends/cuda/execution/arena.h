#pragma once

#include <cstdint>
#include <vector>

#include "backends/cuda/driver/driver.h"

namespace fuseline::cuda {

// Device memory that grows in place: a reserved range of addresses, with memory mapped into it as
// it is needed. Growing therefore waits for no work in flight and makes no graph stale. On a GPU
// without virtual memory, it is one allocation, whose first size is also its capacity.
class Arena {
 public:
  explicit Arena(std::int64_t capacity);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  // No work may still be using it.
  ~Arena();

  [[nodiscard]] CUdeviceptr base() const { return base_; }
  [[nodiscard]] std::int64_t capacity() const { return capacity_; }
  [[nodiscard]] std::int64_t mapped() const { return mapped_; }

  // Makes the first `bytes` usable. False, with nothing changed, if the GPU has no room.
  [[nodiscard]] bool grow_to(std::int64_t bytes);

 private:
  [[nodiscard]] bool allocate_once(std::int64_t bytes);

  Release release_;
  std::int64_t page_bytes_;  // 0 without virtual memory.
  std::int64_t capacity_;
  std::int64_t mapped_ = 0;
  CUdeviceptr base_ = 0;
  std::vector<std::int64_t> chunks_;  // The bytes of each mapping.
};

}  // namespace fuseline::cuda
