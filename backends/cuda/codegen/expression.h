// Elements and elementwise nodes as CUDA text. The text belongs inside namespace fuseline::cuda,
// after "backends/cuda/kernels/element.cuh" and "ops/scalar_functions.h".
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "graph/graph.h"

namespace fuseline::cuda {

// The type that holds an element in memory.
const char* storage_type_name(ElementType type);
// The type that holds it in arithmetic: float for the 16-bit reals, and otherwise the same.
const char* compute_type_name(ElementType type);

// An element of a host tensor, exactly, in its compute type.
std::string literal(const Tensor& tensor, std::int64_t index = 0);

// The result of a Pointwise or Cast node. It and the operands have their compute types, so a 16-bit
// real is rounded only by a Cast.
std::string elementwise_expression(const Node& node, std::span<const std::string> operands);

}  // namespace fuseline::cuda
