// What the CPU back end's tests share.
#pragma once

#include <source_location>
#include <string>
#include <vector>

#include "ops/builder.h"
#include "ops/fused/fusion.h"
#include "tests/support/conformance.h"

namespace fuseline::cpu {

// A graph under construction.
class TestGraph : public Builder {
 public:
  TestGraph() : Builder(graph_) {}

  Value* input(Shape shape, ElementType type = ElementType::kFloat32);
  // A random constant.
  Value* weight(Extents shape, double scale = 1, ElementType type = ElementType::kFloat32);
  void output(const Values& values);

  // The graph as one fusion node, whatever the passes would have made of it.
  Graph fused(FusionKind kind);

 private:
  Graph graph_;
  int seed_ = 0;
};

// Checks the graph, just as it stands, against the reference: on one thread and on three, and with
// each instruction set that this processor has. Fails if any step falls back on the reference.
void expect_kernels_conform(const Graph& graph, const InputSpec& spec = {},
                            const CheckOptions& options = {},
                            std::source_location where = std::source_location::current());

}  // namespace fuseline::cpu
