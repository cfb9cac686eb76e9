// Functions that are no ops of their own, in a form that keeps their precision near zero.
#pragma once

#include "ops/builder.h"

namespace fuseline {

// exp(x) - 1
Value* build_expm1(Builder& builder, Value* x);
// log(1 + x)
Value* build_log1p(Builder& builder, Value* x);

// The logarithm of `x`, where that is a softmax or a sigmoid or elements taken from one, computed
// from the scores, so that it stays finite where the probability underflows. Otherwise null.
Value* log_of_probability(Builder& builder, Value* x, int most_moves = 8);

}  // namespace fuseline
