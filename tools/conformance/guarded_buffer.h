#pragma once

#include <cstdint>

#include "graph/type.h"

namespace fuseline {

// A tensor between guard bytes. All bytes start as 0xFF, which is NaN in every real type, so a
// stray read or a missing write shows in the result, and a stray write shows in the guards.
class GuardedBuffer {
 public:
  enum class Fit : std::uint8_t {
    kAligned,
    kMisaligned,  // Aligned only to its element.
    kExact,       // No guards, so that a sanitizer knows where it ends.
  };

  // Like `model`, but for its data.
  GuardedBuffer(const Tensor& model, Device device, Fit fit);

  [[nodiscard]] const Tensor& tensor() const { return tensor_; }
  // Sets every byte to 0xFF again.
  void poison() const;
  [[nodiscard]] bool guards_hold() const;

 private:
  std::int64_t guard_bytes_;
  std::int64_t offset_;
  Tensor bytes_;
  Tensor tensor_;
};

}  // namespace fuseline
