#pragma once

#include "ops/builder.h"

namespace fuseline {

// A guess at how large each channel of `value` usually is, as a float32 weight. It follows the ops
// that lead from projections to `value`, and takes all else to be about 1.
Value* typical_magnitudes(Builder& builder, Value* value);

}  // namespace fuseline
