// What runs on the GPU for one set of sizes, as plain data. Direct launches and graphs both
// read it, and nothing here needs a GPU or CUDA's headers.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ops/window.h"
#include "passes/memory_plan.h"

namespace fuseline::cuda {

// CUDA source with one `extern "C" __global__` entry point. It may include the embedded headers:
// "backends/cuda/kernels/*.cuh" and "ops/scalar_functions.h". Equal kernels compile once, so the
// source holds no run-time size and no name from the model.
struct Kernel {
  std::string entry;
  std::string source;
  // The highest `kRelief` of kernels/relief.cuh that the source answers to. At each level it needs
  // fewer registers, or has more, under the same launch.
  int reliefs = 0;
};

// A tiled TMA descriptor, passed as a 128-byte `__grid_constant__` parameter. Axes are innermost
// first. Reads out of bounds give zero, and writes there are dropped.
struct TensorMap {
  Location base;
  int element_bytes;
  std::vector<std::int64_t> extents;
  std::vector<std::int64_t> strides;  // In bytes, for every axis but the innermost.
  std::vector<int> box;
  int swizzle_bytes = 0;  // 0, 32, 64 or 128.
  // The elements are floats, and a load rounds them to the nearest TF32. wgmma would truncate them.
  bool rounds_to_tf32 = false;
};

using TensorMaps = std::vector<TensorMap>;

// Lets a kernel fail its call for bad data. It arrives as the Alarm of kernels/alarm.cuh. The
// kernel need only raise it and stay in bounds: the call then poisons every output, and reports
// `message`.
struct Alarm {
  Alarm(const Node& node, const char* fault) : message("node '" + node.name() + "': " + fault) {}

  std::string message;
};

// Arrives as the AlarmRelay of kernels/alarm.cuh, for the kernel that ends such a call.
struct AlarmRelay {};

// Arrives as a pointer to an unsigned that is zero, and that the kernel must leave at zero. Blocks
// can share out work with it, and no step has to clear it first.
struct TicketCounter {};

using Locations = std::vector<Location>;

// One kernel parameter. A Location arrives as a pointer, and Locations, Extents and TensorMaps as
// structs of pointers, of int64s and of maps.
using Argument = std::variant<Location, Locations, std::int32_t, std::int64_t, float, double,
                              Extents, TensorMap, TensorMaps, Alarm, AlarmRelay, TicketCounter>;

struct KernelLaunch {
  std::shared_ptr<const Kernel> kernel;
  std::array<int, 3> grid = {1, 1, 1};
  int threads = 1;
  int cluster = 1;  // Blocks along x.
  int shared_bytes = 0;
  // Programmatic dependent launch: the kernel may start before the step ahead of it has finished,
  // and waits for it (griddepcontrol.wait) before it touches anything but constants.
  bool is_dependent_launch = false;
  // The kernel starts only once all of its blocks fit on the GPU, so they may wait for each other.
  bool is_cooperative = false;
  std::vector<Argument> arguments;
};

struct MemoryFill {
  Location to;
  std::int64_t bytes;
  std::uint8_t value = 0;
};

// A batch of matrices. Strides are in elements.
struct Matrices {
  Location data;
  bool transposed = false;  // Whether a column is contiguous, rather than a row.
  std::int64_t leading_stride = 0;
  std::int64_t batch_stride = 0;
};

// result = relu(factor * lhs x rhs + bias), on cuBLASLt.
struct Matmul {
  ElementType operand_type;
  ElementType result_type;
  std::int64_t batch;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  Matrices lhs;
  Matrices rhs;
  Matrices result;  // Never transposed.
  double factor = 1;
  bool tf32 = false;
  std::optional<Location> bias;  // One for each column, in the result's type.
  bool relu = false;
  // The ReLU as a launch of its own, for an algorithm that would turn NaN into zero.
  std::optional<KernelLaunch> rectifier;
  Location workspace;
  std::int64_t workspace_bytes = 0;
};

// A convolution on cuDNN, over two or three spatial axes. Each is padded by its `pad_before`.
struct LibraryConvolution {
  Convolution op;
  ElementType type;
  Extents input_shape;
  Extents weight_shape;
  Extents result_shape;
  bool tf32 = false;
  bool channels_last = false;  // In memory, for all three. The shapes have them second either way.
  Location input;
  Location weights;
  Location result;
  Location workspace;
  std::int64_t workspace_bytes = 0;
};

// A tensor of [batch, heads, positions, width]. Strides are in elements.
struct Heads {
  Location data;
  Extents shape;
  Extents strides;
};

// result = Softmax(scale * query . key) . value, on cuDNN. Neighbouring heads of the queries may
// share one of the keys and values.
struct LibraryAttention {
  ElementType type;
  Heads query;
  Heads key;
  Heads value;
  Heads result;
  float scale = 1;
  bool is_causal = false;  // A query sees the keys up to its own position.
  Location workspace;
  std::int64_t workspace_bytes = 0;
  KernelLaunch substitute;  // Runs instead where cuDNN is missing, or has no kernel.
};

struct Step;

// Waits for the bool at `condition`, and takes one of two ways on the host.
struct HostBranch {
  Location condition;
  std::vector<Step> if_true;
  std::vector<Step> if_false;
};

// Repeats `body` from the host while the bool at `go` holds, at most the int64 at `limit` times.
struct HostLoop {
  Location limit;
  Location go;
  bool body_may_stop;  // If not, `go` is read only once.
  Location trip;       // Receives the trip's number before each.
  std::vector<Step> body;
  std::vector<MemoryCopy> rows;  // After trip t, each goes to `to + t * bytes`.
  std::int64_t row_count;
};

using Action = std::variant<KernelLaunch, MemoryFill, MemoryCopy, Matmul, LibraryConvolution,
                            LibraryAttention, HostBranch, HostLoop>;

struct Step {
  const Node* node;  // Null for a final copy.
  Action action;
};

struct Plan {
  std::vector<Step> steps;
  MemoryPlan memory;
};

}  // namespace fuseline::cuda
