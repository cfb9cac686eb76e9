// The CPU back end: oneDNN for products and convolutions, Highway for vectors.
#pragma once

#include <memory>

#include "backends/executable.h"

namespace fuseline::cpu {

// This machine, with `threads` threads. 0 takes `default_threads`.
Target host_target(int threads = 0);

Pipeline pipeline();

// Packs the weights of an optimised graph. Calls take tensors on the host only, and are complete on
// return.
std::unique_ptr<Executable> make_executable(std::shared_ptr<const Graph> graph,
                                            const BackendOptions& options);

}  // namespace fuseline::cpu
