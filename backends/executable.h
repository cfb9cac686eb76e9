// What the runtime and the tools ask of a back end.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/deferred_error.h"
#include "backends/random_keys.h"
#include "backends/target.h"
#include "fuseline/stream.h"
#include "graph/graph.h"
#include "passes/memory_plan.h"
#include "passes/pass.h"

namespace fuseline {

struct BackendOptions {
  PassOptions passes;
  std::int64_t memory_limit = 0;  // On one call's workspace; 0 for none.
  // For the conformance harness: fill the arena with NaN before each call, put guard bytes around
  // it, and fail the call if they change.
  bool checked_memory = false;
  // Executables made from copies of these options share it, and each reports the others' errors.
  std::shared_ptr<DeferredError> deferred_error = std::make_shared<DeferredError>();
  // They share these too, so that no two of their calls draw the same numbers.
  std::shared_ptr<RandomKeys> random_keys = std::make_shared<RandomKeys>();
};

// The device has no room for a call's workspace. Nothing has run, so the call may be made again.
class NoWorkspace : public Error {
 public:
  explicit NoWorkspace(const std::string& message)
      : Error(absl::StatusCode::kResourceExhausted, message) {}
};

// Is told of each step of a call, on the calling thread, around its run or its launch.
class StepObserver {
 public:
  virtual ~StepObserver() = default;
  // `node` is null for a final copy.
  virtual void begin(const Node* node) = 0;
  virtual void end() = 0;
};

// Gives memory on the executable's device, aligned to 64 bytes on the host and 512 on a GPU. It
// stays the call's until the work that the call has enqueued is done. Throws if it cannot.
using Allocate = std::function<void*(std::int64_t bytes)>;

// One call. Tensors are in the graph's order and have its types under `sizes`. Each may be on the
// host or on the executable's device and have any alignment, and an output may be the buffer of an
// input.
struct Call {
  const Sizes& sizes;
  std::span<const Tensor> inputs;
  std::span<const Tensor> outputs;
  // With a stream the work is only enqueued; without one it is complete on return.
  std::optional<Stream> stream;
  // If set, the workspace comes from here, in at most one piece, as from a host framework's cache.
  // The caller then vouches that all of its tensors on a GPU are on the same one.
  Allocate allocate;
  int threads = 0;  // On the CPU; 0 for those of the target.
  StepObserver* observer = nullptr;
  // Memory that the caller holds for this call, which counts toward the limit.
  std::int64_t held_bytes = 0;
  // For the random ops. If unset, the call takes the options' next.
  std::optional<RandomKeys::Key> random_key;
};

// A plan, as graph-dump shows it.
struct PlanSummary {
  struct Step {
    const Node* node;    // Null for a final copy.
    std::string action;  // A kernel's or library routine's name, "copy", and so on.
    std::string detail;  // Its launch shape or sizes.
    Device device;
    bool is_launch;  // A kernel or library call, as against a copy or a fill.
  };

  std::vector<Step> steps;
  std::vector<ArenaSlice> slices;
  std::int64_t workspace_bytes = 0;
};

// An optimised graph, made ready for one device and any sizes.
class Executable {
 public:
  virtual ~Executable() = default;

  // Needs no device. Ignores the memory limit.
  [[nodiscard]] virtual PlanSummary describe(const Sizes& sizes) const = 0;

  // May be called from several threads at once. If the workspace passes the limit or cannot be
  // had, throws kResourceExhausted with the bytes needed, before any output is written. Bad data
  // in a call that only enqueues poisons its outputs, and goes to the options' `deferred_error`.
  virtual void run(const Call& call) = 0;

  // Whether a call with these sizes and a stream only enqueues, and no data can make it fail.
  [[nodiscard]] virtual bool enqueues_any_data(const Sizes& /*sizes*/) { return false; }
};

}  // namespace fuseline
