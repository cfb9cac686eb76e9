// What the projection passes agree on: which matmuls a fused kernel can take, and which ops can
// follow them in its epilogue.
#pragma once

#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "ops/contract.h"
#include "passes/pass.h"

namespace fuseline {

// Why the shape of this row matmul rules fusing it out, if it does.
std::optional<std::string> projection_obstacle(const Node& matmul,
                                               const Capabilities& capabilities);

// Whether a fused kernel can load, compute and store the values of this elementwise node.
bool has_fusable_types(const Node& node);

// Whether `node` contracts two [..., R, S, C] values to a third, with a matrix product for each
// leading index and channel. The triangle update's contraction is one, in either direction.
bool is_pairwise_contraction(const Node& node);

// Numbers each value by the fused stages that must run before it exists. A projection's result
// opens a stage, which has an odd number. The elementwise ops that can follow it in one kernel keep
// that number, and any other op closes the stage, taking the next. Nodes of one odd number can
// therefore be fused in any combination without making a cycle.
class Stages {
 public:
  // Only the row matmuls that the kernel should take open stages.
  Stages(const Graph& graph, const PassContext& context);

  [[nodiscard]] int of(const Value* value) const;
  [[nodiscard]] bool is_open(const Value* value) const { return of(value) % 2 == 1; }

 private:
  struct Place {
    int stage = 0;
    int depth = 0;  // Of elementwise ops since the matmul.
  };

  void postpone_gate(const Node& node, const Capabilities& capabilities);
  [[nodiscard]] bool opens_stage(const Node& node, const PassContext& context) const;
  [[nodiscard]] bool follows_fusable_work(const Value* value, int depth = 0) const;
  [[nodiscard]] bool continues_epilogue(const Node& node, int stage) const;

  absl::flat_hash_map<const Value*, Place> places_;
};

}  // namespace fuseline
