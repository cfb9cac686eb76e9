// The lives of the graphs that callers capture. A graph lives until it and all of its instances
// have been destroyed and have finished. Thread-safe.
#pragma once

#include <memory>

#include "backends/cuda/execution/lane.h"

namespace fuseline::cuda {

// Expires with the graph that the lane is part of.
std::weak_ptr<void> life_of_graph(const Lane& lane);

// Keeps `resource` at least as long as that graph lives.
void keep_for_graph(const Lane& lane, std::shared_ptr<void> resource);

// Lets go of what dead graphs needed. The driver tells of a death on a thread that may not call it.
void release_for_dead_graphs();

}  // namespace fuseline::cuda
