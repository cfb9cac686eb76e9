#pragma once

#include <vector>

#include "ops/fused/fusion.h"

namespace fuseline {

// Which constants move into a fusion's body. The others become its operands.
enum class Captures : std::uint8_t { kScalarConstants, kAllConstants };

// Copies `members`, which are in execution order, into the body of a new Fusion node, and redirects
// the uses of `results` to it. A member that something outside still uses, but that is not among
// `results`, stays in the graph as well, and so is computed twice. The caller sees to it that no
// path leaves the results and comes back to a member.
Node* outline(Graph& graph, FusionKind kind, const std::vector<Node*>& members,
              const Values& results, Captures captures);

// Puts a fusion of the same kind and operands, with this body, in the place of `fusion`.
void replace_body(Graph& graph, const Node& fusion, Graph body);

// The results of `members` that are outputs of the graph or that other nodes use.
Values escaping_values(const std::vector<Node*>& members);

}  // namespace fuseline
