#pragma once

#include <set>
#include <string>

#include "graph/graph.h"

namespace fuseline {

// The size symbols that `node` needs to run, beside those in the types of its operands.
std::set<std::string> symbols_of(const Node& node);

}  // namespace fuseline
