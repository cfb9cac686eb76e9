#pragma once

#include <set>
#include <string>
#include <vector>

#include "fuseline/options.h"
#include "graph/graph.h"
#include "passes/target.h"

namespace fuseline {

struct PassOptions {
  Target target;
  Precision precision = Precision::kFast;
  bool fusion = true;
  // Works through the channels of pairwise contractions in this many groups, to save workspace.
  int channel_groups = 1;
};

// Why a near miss was left alone, such as "not fused: its type is float64".
struct Remark {
  std::string node;
  std::string text;

  auto operator<=>(const Remark&) const = default;
};

struct PassContext {
  PassOptions options;
  std::vector<Remark> remarks;
  std::set<Remark> recorded;

  // Records each remark once.
  void remark(const Node& node, std::string text);
};

// A pass receives a tidy graph. The pipeline tidies and verifies what it leaves.
struct Pass {
  const char* name;
  void (*run)(Graph& graph, PassContext& context);
};

}  // namespace fuseline
