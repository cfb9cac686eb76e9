// The ops of ops/fused/scaled.h in terms of others, for where no kernel has them.
#pragma once

#include "ops/builder.h"

namespace fuseline {

// The results of `op` on `operands`, or none if it is no such op. A ScaledContract takes every line
// to be odd.
Values spell_out_scaling(Builder& builder, const Op& op, const Values& operands);

}  // namespace fuseline
