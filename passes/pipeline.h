#pragma once

#include <span>
#include <vector>

#include "passes/pass.h"

namespace fuseline {

// Runs each pass, then tidies and verifies the graph. An error names the pass at fault.
void run_passes(std::span<const Pass> passes, Graph& graph, PassContext& context);

// Simplifies and fuses `graph` for the target, and returns the remarks on near misses. With fusion
// off, the graph stays as imported.
std::vector<Remark> optimize(Graph& graph, const PassOptions& options);

}  // namespace fuseline
