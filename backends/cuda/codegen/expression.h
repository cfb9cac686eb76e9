// Element types and constants as CUDA text, which needs kernels/element.cuh.
#pragma once

#include <cstdint>
#include <string>

#include "graph/graph.h"

namespace fuseline::cuda {

// The type that holds an element in memory.
const char* storage_type_name(ElementType type);
// The type that holds it in arithmetic: float for the 16-bit reals, and otherwise the same.
const char* compute_type_name(ElementType type);

// An element of a host tensor, exactly, in its compute type.
std::string literal(const Tensor& tensor, std::int64_t index = 0);

}  // namespace fuseline::cuda
