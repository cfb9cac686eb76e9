// A program's graph as optimised for its device, whole and, where memory has run short, in slices.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "backends/executable.h"

namespace fuseline::python {

struct ProgramVariant {
  Slicing slicing;
  std::shared_ptr<const Graph> graph;
  std::vector<Remark> remarks;
  std::unique_ptr<Executable> executable;
};

// The caller holds the GIL, which is released while a graph is optimised. No variant is ever
// dropped.
class Variants {
 public:
  Variants(const Graph& graph, PassOptions options);

  [[nodiscard]] const ProgramVariant& whole() const { return whole_; }
  // The one with the fewest slices that needs less workspace at these sizes, or null.
  const ProgramVariant* smaller_than(const ProgramVariant& variant, const Sizes& sizes);

 private:
  [[nodiscard]] ProgramVariant compile(const Slicing& slicing) const;

  Graph source_;
  PassOptions options_;
  ProgramVariant whole_;
  std::map<std::string, ProgramVariant> sliced_;
};

}  // namespace fuseline::python
