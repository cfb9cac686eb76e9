// Guesses how large each channel of a value usually is, from the weights alone. A guess may cost
// time if it is wrong, but must never decide a result.
#pragma once

#include "ops/builder.h"

namespace fuseline {

// Follows the ops' `range` rules, and builds the formulas that they give.
class RangeFinder : public Builder {
 public:
  explicit RangeFinder(const Builder& builder) : Builder(builder) {}

  Range range_of(Value* value);
  // |center| + spread, or null for no guess.
  Value* magnitude(const Range& range);
  // `kind` of both, or the one that is not null.
  Value* joined(PointwiseKind kind, Value* a, Value* b);

 private:
  Range moved(const Node& node);

  int depth_ = 0;
};

// The magnitude of `value`, or 1 where there is no guess.
Value* typical_magnitudes(Builder& builder, Value* value);

}  // namespace fuseline
