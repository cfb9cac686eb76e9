#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "fuseline/options.h"
#include "graph/graph.h"
#include "passes/capabilities.h"
#include "passes/slicing/slicing.h"

namespace fuseline {

// Why a near miss was left alone, such as "not fused: its type is float64".
struct Remark {
  std::string node;
  std::string text;

  auto operator<=>(const Remark&) const = default;
};

struct PassContext {
  Capabilities capabilities;
  Precision precision = Precision::kFast;
  Slicing slicing;
  std::vector<Remark> remarks;
  std::set<Remark> recorded;

  // Records each remark once.
  void remark(const Node& node, std::string text);
};

// A pass receives a tidy graph, and leaves one of the same meaning.
struct Pass {
  const char* name;
  void (*run)(Graph& graph, PassContext& context);
};

// Runs each pass, then tidies and verifies the graph. An error names the pass at fault.
void run_passes(std::span<const Pass> passes, Graph& graph, PassContext& context);

// How a back end wants a graph optimised.
struct Pipeline {
  Capabilities capabilities;
  std::vector<Pass> passes;
};

}  // namespace fuseline
