// Functions that are no ops of their own, in a form that keeps their precision near zero.
#pragma once

#include "ops/builder.h"

namespace fuseline {

// exp(x) - 1
Value* build_expm1(Builder& builder, Value* x);
// log(1 + x)
Value* build_log1p(Builder& builder, Value* x);

}  // namespace fuseline
