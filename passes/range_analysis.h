// Bounds on the magnitudes of values, whatever the inputs. They start at normalisations, saturating
// functions and constants, and say where float16 can hold a value, and at which scale.
#pragma once

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "graph/graph.h"

namespace fuseline {

// |element| <= bound(its channel) * |factors[0]| * |factors[1]| * ...
struct Range {
  std::vector<double> channels;  // One for each channel of the last axis, or one for all.
  double row_norm;               // The like bound on the length of a row.
  // An estimate of the root mean square, taking values as independent. Far under the bound, it
  // warns that a scale which is safe from overflow would invite underflow.
  double typical;
  Values factors;  // Per-row values, such as a float mask, that are known only at run time.

  [[nodiscard]] double bound(std::size_t channel) const {
    return channels[channels.size() == 1 ? 0 : channel];
  }
  [[nodiscard]] double largest() const;
  // How many times the bounds exceed the typical magnitude.
  [[nodiscard]] double slack() const;
};

class RangeAnalysis {
 public:
  explicit RangeAnalysis(const Graph& graph);

  // Null where nothing bounds the value.
  [[nodiscard]] const Range* find(const Value* value) const;

 private:
  absl::flat_hash_map<const Value*, Range> ranges_;
};

}  // namespace fuseline
