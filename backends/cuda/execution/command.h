// Actions, made ready to run. A new kind of action needs a `prepare` here, and a line in
// summary.cc.
#pragma once

#include <functional>

#include "backends/cuda/execution/modules.h"
#include "backends/cuda/execution/queue.h"
#include "backends/cuda/plan/plan.h"

namespace fuseline::cuda {

// Enqueues one step. Threads share it. A caller may capture it, unless it waits on the host.
using Command = std::function<void(const Queue&)>;

struct Preparation {
  const Modules& modules;
  bool follows_kernel;  // Whether the step ahead ends in a kernel, as a dependent launch needs.
};

// These run once for each set of sizes, and touch no buffer. The action outlives the command.
Command prepare(const KernelLaunch& launch, const Preparation& preparation);
Command prepare(const MemoryFill& fill, const Preparation& preparation);
Command prepare(const MemoryCopy& copy, const Preparation& preparation);
Command prepare(const Matmul& matmul, const Preparation& preparation);
Command prepare(const LibraryConvolution& convolution, const Preparation& preparation);
Command prepare(const LibraryAttention& attention, const Preparation& preparation);
Command prepare(const HostBranch& branch, const Preparation& preparation);
Command prepare(const HostLoop& loop, const Preparation& preparation);

}  // namespace fuseline::cuda
