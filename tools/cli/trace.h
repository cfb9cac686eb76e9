// A timeline in the JSON trace format, which Perfetto and chrome://tracing open.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "tools/cli/profile.h"
#include "tools/cli/timing.h"

namespace fuseline::cli {

using Phases = std::vector<std::pair<std::string, Span>>;

// One track has the phases, which are in order. Another has the nodes, end to end after those.
std::string trace_json(const std::string& title, const Phases& phases,
                       const std::vector<NodeProfile>& nodes);

}  // namespace fuseline::cli
