// Control flow that only the data can decide. The importer resolves the rest: it inlines the branch
// taken, and unrolls short loops. Regions use the size symbols of the graph around them.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace fuseline {

// Operands: a bool scalar, then the inputs of either branch. Both have the same output types.
struct If {
  std::shared_ptr<const Graph> then_branch;
  std::shared_ptr<const Graph> else_branch;

  static std::string name() { return "If"; }
  [[nodiscard]] std::vector<const Graph*> regions() const {
    return {then_branch.get(), else_branch.get()};
  }
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
};

// Runs the body while `go` holds, at most `limit` times.
//
//   operands       limit (int64 scalar), go (bool scalar), carried..., invariant...
//   body inputs    trip number (int64 scalar), carried..., invariant...
//   body outputs   go, carried..., rows...
//   results        carried..., each row stacked along a new first axis of size `trips`
//
// Carried values keep their types. A loop that has rows is sure to run exactly `trips` times.
struct Loop {
  std::shared_ptr<const Graph> body;
  int carried = 0;
  Dim trips = 0;

  static std::string name() { return "Loop"; }
  [[nodiscard]] std::string attributes() const;
  [[nodiscard]] std::vector<const Graph*> regions() const { return {body.get()}; }
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
};

}  // namespace fuseline
