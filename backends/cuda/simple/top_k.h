// TopK over rows, for the op itself and for the ops that begin with a sort.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/cuda/simple/cumulative_sum.h"

namespace fuseline::cuda {

class RowRanking {
 public:
  // Without positions, a long sort moves far fewer bytes.
  RowRanking(ElementType type, bool largest, bool has_positions);

  // Those that may be launched to keep `count` of each row of `input`, at any sizes.
  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels(const Value* input,
                                                                   const Dim& count) const;
  [[nodiscard]] std::int64_t scratch_bytes(RowExtents rows, std::int64_t count) const;
  // The results are the values and their int64 positions.
  [[nodiscard]] std::vector<KernelLaunch> launches(RowExtents rows, std::int64_t count,
                                                   Location input, Locations results,
                                                   Location scratch) const;

 private:
  class Planner;

  int element_bytes_;
  int position_bytes_;
  std::string declarations_;
  std::shared_ptr<const Kernel> keep_first_;
  std::shared_ptr<const Kernel> keep_best_;
  std::shared_ptr<const Kernel> sort_;
  std::shared_ptr<const Kernel> count_;
  std::shared_ptr<const Kernel> move_;
  RowScan scan_{ElementType::kInt64};
};

}  // namespace fuseline::cuda
