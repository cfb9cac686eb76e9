// Inputs that the command line leaves to the program.
#pragma once

#include <vector>

#include "tools/conformance/inputs.h"

namespace fuseline::cli {

// Inputs in the model's order, good for planning only: a large one has no data.
std::vector<Tensor> planning_inputs(const GraphSource& source, const InputSpec& spec);

// Whether the model takes inputs of these shapes.
absl::Status try_shapes(const GraphSource& source, const InputSpec& spec);

// `spec`, with the first of a few values for its open sizes that the model takes.
InputSpec with_workable_sizes(const GraphSource& source, InputSpec spec);

// Every input, with a notice on stderr of those that are random.
Tensors complete_inputs(const GraphSource& source, const InputSpec& spec);

}  // namespace fuseline::cli
