// What the lowerings with one plain kernel share.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "backends/cuda/lowering.h"

namespace fuseline::cuda {

// The kernel in kernels/PATH.cuh, which is named after its file. It is compiled after the header
// `prelude`, and `declarations` of the types and constants that it leaves open.
std::shared_ptr<const Kernel> configured_kernel(const std::string& path,
                                                const std::string& declarations,
                                                const std::string& prelude = "simple");

// Declarations such as "using Name = float;".
std::string declare_type(const char* name, ElementType type);
std::string declare_flag(const char* name, bool value);
std::string declare_number(const char* name, std::int64_t value);
std::string declare_axis_capacity(int capacity);

// A dependent launch with at least `threads` threads in all.
KernelLaunch launch_of_threads(std::shared_ptr<const Kernel> kernel, std::int64_t threads,
                               std::vector<Argument> arguments, int block_threads = 256);

// A dependent launch whose blocks take rows of `length` elements in turn.
KernelLaunch launch_of_rows(std::shared_ptr<const Kernel> kernel, std::int64_t rows,
                            std::int64_t length, std::vector<Argument> arguments);

// How many neighbouring threads should share each of `sums` sums: more when the sums are too few to
// fill the GPU. A power of two up to a warp.
std::int32_t lanes_for_sums(std::int64_t sums, std::int64_t terms);

// An axis of an index space, with its strides in two tensors.
struct PairedAxis {
  std::int64_t extent;
  std::int64_t first;
  std::int64_t second;
};

// The same space in as few axes as can be, but at least one. They come innermost first.
std::vector<PairedAxis> merge_paired_axes(const std::vector<PairedAxis>& axes);
// The argument for PairedAxes<kAxisCapacity> in kernels/simple.cuh, from axes outermost first.
Extents pack_paired_axes(const std::vector<PairedAxis>& axes, int capacity);
// Rounded up, so that most ranks share a kernel.
inline int axis_capacity(int rank) { return static_cast<int>(round_up(rank + 1, 8)); }

inline Extents extents_of(const Value* value, const Sizes& sizes) {
  return evaluate(value->shape(), sizes);
}

class OneKernelLowering : public Lowering {
 public:
  explicit OneKernelLowering(std::shared_ptr<const Kernel> kernel) : kernel_(std::move(kernel)) {}

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    return {kernel_};
  }

 protected:
  [[nodiscard]] const std::shared_ptr<const Kernel>& kernel() const { return kernel_; }

 private:
  std::shared_ptr<const Kernel> kernel_;
};

}  // namespace fuseline::cuda
