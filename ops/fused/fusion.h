#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "graph/graph.h"

namespace fuseline {

// Which pass made a fusion, and so what its body may hold and which kernel runs it. Each kind is a
// constant in the header that describes its bodies.
struct FusionKind {
  std::string_view name;

  bool operator==(const FusionKind&) const = default;
};

// Several ops run as one. The body is their unfused graph: the fusion's definition, and what
// graph-dump shows. Its inputs and outputs are the node's operands and results.
struct Fusion {
  FusionKind kind;
  std::shared_ptr<const Graph> body;

  static std::string name() { return "Fusion"; }
  [[nodiscard]] std::string attributes() const { return std::string(kind.name); }
  [[nodiscard]] std::vector<const Graph*> regions() const { return {body.get()}; }
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
};

// The body of `node` if it is a fusion of this kind, or null.
inline const Graph* fusion_body(const Node& node, FusionKind kind) {
  const auto* fusion = node.as<Fusion>();
  return fusion != nullptr && fusion->kind == kind ? fusion->body.get() : nullptr;
}

}  // namespace fuseline
