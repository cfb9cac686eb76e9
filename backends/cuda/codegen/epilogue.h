// The epilogue of a LibraryCall where the library does not run it.
#pragma once

#include "backends/cuda/plan/program.h"
#include "ops/fused/library_call.h"

namespace fuseline::cuda {

// Declares `finish_sum(sum, bias, channel)`, which a plain kernel calls before it stores.
std::string declare_epilogue(const LibraryCall& call, Precision precision);

// Such a kernel takes a pointer even if there is no bias.
inline Location bias_argument(const LibraryCall& call, const NodePlanner& planner) {
  return call.bias ? planner.operand(*call.bias) : Location();
}

// An epilogue as a generated loop over the sums that a library stored, in place. Its sizes are
// open, so that all results of one type share their kernels.
class EpiloguePass {
 public:
  EpiloguePass(const LibraryCall& call, bool adds_bias, const LoweringContext& context);

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const {
    return program_.kernels();
  }
  // The bias, if there is one, runs along axis 1 of `shape`.
  [[nodiscard]] KernelLaunch launch(Location sums, const Extents& shape, Location bias = {}) const;

 private:
  std::unique_ptr<const Graph> graph_;
  Program program_;
};

}  // namespace fuseline::cuda
