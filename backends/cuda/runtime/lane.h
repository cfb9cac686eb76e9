#pragma once

#include <cstdint>
#include <memory>

#include "backends/cuda/driver.h"

namespace fuseline::cuda {

// A sequence of work that CUDA runs in order: a stream, or a stream's part in a caller's capture.
struct Lane {
  CUstream stream = nullptr;
  std::uint64_t id = 0;     // Of the stream, or of the capture. Handles are reused; these are not.
  CUgraph graph = nullptr;  // What the caller is capturing.

  static Lane of(CUstream stream);

  [[nodiscard]] bool is_captured() const { return graph != nullptr; }
  // Expires once the captured graph and all of its instances are destroyed and have finished.
  [[nodiscard]] std::weak_ptr<void> watch_graph() const;

  bool operator==(const Lane&) const = default;
};

}  // namespace fuseline::cuda
