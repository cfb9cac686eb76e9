// What Session and the tools ask of a back end.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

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
};

// One call. Tensors are in the graph's order and have its types under `sizes`. Each may be on the
// host or on the device and have any alignment, and an output may be the buffer of an input.
struct Call {
  const Sizes& sizes;
  std::span<const Tensor> inputs;
  std::span<const Tensor> outputs;
  // With a stream the work is only enqueued; without one it is complete on return.
  std::optional<Stream> stream;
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
  // had, throws kResourceExhausted with the bytes needed, before any output is written.
  virtual void run(const Call& call) = 0;

  // Whether a caller's stream capture refers to its memory, so that it lives as long as the
  // Session.
  [[nodiscard]] virtual bool is_pinned() const { return false; }
};

}  // namespace fuseline
