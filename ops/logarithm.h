#pragma once

#include "ops/builder.h"

namespace fuseline {

// The logarithm of `x`, where that is a softmax or a sigmoid or elements taken from one, computed
// from the scores, so that it stays finite where the probability underflows. Otherwise null.
Value* log_of_probability(Builder& builder, Value* x);

}  // namespace fuseline
