// The back end that the others are tested against: each op by its plain definition.
#pragma once

#include <memory>

#include "backends/executable.h"

namespace fuseline::reference {

// Runs any graph, whatever target it was optimised for. Calls take tensors on the host only.
std::unique_ptr<Executable> make_executable(std::shared_ptr<const Graph> graph);

}  // namespace fuseline::reference
