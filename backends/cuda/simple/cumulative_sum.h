// CumSum over rows, for the op itself and for the kernels that sort.
#pragma once

#include <vector>

#include "backends/cuda/lowering.h"

namespace fuseline::cuda {

struct RowExtents {
  std::int64_t count;
  std::int64_t length;
};

RowExtents row_extents(const Value* value, const Sizes& sizes);

// How threads share rows: each is cut into parts, and `lanes` neighbours walk a part.
struct RowParts {
  // Long rows are cut until the parts fill the GPU, and none is longer than `longest`.
  RowParts(RowExtents rows, std::int64_t longest);

  std::int64_t count;  // In a row.
  std::int64_t length;
  std::int32_t lanes;  // A whole warp if there are several parts.
};

class RowScan {
 public:
  explicit RowScan(ElementType type);

  [[nodiscard]] const std::shared_ptr<const Kernel>& kernel() const { return kernel_; }
  [[nodiscard]] static std::int64_t scratch_bytes(RowExtents rows);
  // `from` and `to` may be the same.
  [[nodiscard]] std::vector<KernelLaunch> launches(RowExtents rows, Location from, Location to,
                                                   Location scratch) const;

 private:
  std::shared_ptr<const Kernel> kernel_;
};

}  // namespace fuseline::cuda
