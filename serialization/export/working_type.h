#pragma once

#include "graph/graph.h"

namespace fuseline {

// The type in which an exported `node` takes an operand of type `element`. ONNX defines many ops
// for fewer types than Fuseline does, and runtimes implement fewer still, so it may be a wider one
// that gives the same result once that is cast back.
ElementType working_type(const Node& node, ElementType element);

}  // namespace fuseline
