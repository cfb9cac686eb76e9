// The one place where elementwise ops become CUDA: for the generated kernels, and for the prologues
// and epilogues of the hand-written ones. Values have their compute types, so a 16-bit real is
// rounded only by a Cast or a store. The text needs kernels/simple.cuh.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "fuseline/options.h"
#include "graph/graph.h"

namespace fuseline::cuda {

// The result of a Pointwise or Cast node, as an expression.
std::string emit_op(const Node& node, std::span<const std::string> operands, Precision precision);

// Whether `node` is a Cast that a store of its result may leave out, as that rounds alike.
bool only_rounds(const Node* node);

// The expression for a value that the kernel supplies itself, such as a load or a sum. Unset for a
// scalar constant or an elementwise op that is left to the emitter.
using Leaves = std::function<std::optional<std::string>(const Value*)>;

// The body of a function that computes one element of `result` from the leaves, and returns it. A
// value that `is_skipped` stands for its operand.
std::string emit_function(const Value* result, const Leaves& leaves, Precision precision,
                          bool (*is_skipped)(const Value*) = nullptr);

}  // namespace fuseline::cuda
