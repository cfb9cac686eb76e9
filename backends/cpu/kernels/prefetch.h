// Memory that a kernel brings into the second-level cache as it computes, for the work after it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace fuseline::cpu {

// Rows of bytes, of which none need be valid.
class Prefetch {
 public:
  Prefetch() = default;
  Prefetch(const void* data, std::int64_t rows, std::int64_t row_bytes, std::int64_t stride_bytes)
      : row_(static_cast<const std::byte*>(data)),
        rows_(rows),
        row_bytes_(row_bytes + kLine - 1),
        stride_(stride_bytes) {}

  // So many calls of `advance` will fetch it all, unless there are more rows.
  void spread_over(std::int64_t calls) {
    if (rows_ > 0)
      pace_ = (row_bytes_ / kStep / std::max<std::int64_t>(calls / rows_, 1) + 1) * kStep;
  }

  void advance() {
    if (rows_ == 0) return;
    const std::byte* end = row_ + std::min(done_ + pace_, row_bytes_);
    for (const std::byte* line = row_ + done_; line < end; line += kStep) {
      __builtin_prefetch(line, 0, 2);
      __builtin_prefetch(line + kLine, 0, 2);
    }
    done_ += pace_;
    if (done_ < row_bytes_) return;
    done_ = 0;
    row_ += stride_;
    --rows_;
  }

 private:
  static constexpr std::int64_t kLine = 64;
  static constexpr std::int64_t kStep = 2 * kLine;

  const std::byte* row_ = nullptr;
  std::int64_t rows_ = 0;
  std::int64_t row_bytes_ = 0;
  std::int64_t stride_ = 0;
  std::int64_t done_ = 0;
  std::int64_t pace_ = 0;
};

}  // namespace fuseline::cpu
