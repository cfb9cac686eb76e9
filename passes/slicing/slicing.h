#pragma once

#include <optional>
#include <string>

#include "graph/dim.h"

namespace fuseline {

// How finely a graph's work is cut up to need less workspace: rows by `slice_rows`, and the
// channels of pairwise contractions by `contract_in_planes`. The graph stays right for all sizes.
struct Slicing {
  int count = 1;
  Sizes typical_sizes;  // They decide which axes are worth cutting.

  // What to try next for a call of these sizes, if anything. Calls of like sizes get the same.
  [[nodiscard]] std::optional<Slicing> finer(const Sizes& sizes) const;
  // Equal for equal slicings.
  [[nodiscard]] std::string key() const;
};

}  // namespace fuseline
