#pragma once

#include <cstdint>

#include "backends/cuda/driver/driver.h"

namespace fuseline::cuda {

// A sequence of work that CUDA runs in order: a stream, or a stream's part in a caller's capture.
struct Lane {
  CUstream stream = nullptr;
  std::uint64_t id = 0;     // Of the stream, or of the capture. Handles are reused; these are not.
  CUgraph graph = nullptr;  // What the caller is capturing.

  static Lane of(CUstream stream);

  [[nodiscard]] bool is_captured() const { return graph != nullptr; }

  bool operator==(const Lane&) const = default;
};

}  // namespace fuseline::cuda
