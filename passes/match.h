// Patterns over values:
//
//   Value* x = nullptr;
//   if (matches(root, op(kMul, {bind(x), op(kSigmoid, {bind(x)})}))) ...
#pragma once

#include <functional>
#include <vector>

#include "ops/pointwise.h"
#include "ops/reduction.h"

namespace fuseline::match {

// Holds if the value fits and `rest`, the remainder of the match, then holds too. Passing the
// remainder in lets a pattern try its alternatives against all that follows.
using Pattern = std::function<bool(Value* value, const std::function<bool()>& rest)>;

// After a failure, every slot is as it was.
bool matches(Value* value, const Pattern& pattern);

Pattern anything();
Pattern when(std::function<bool(const Value*)> holds);
// Stores the value in `slot`. A slot that is already set matches only that same value.
Pattern bind(Value*& slot, Pattern inner = anything());
Pattern either(std::vector<Pattern> alternatives);

Pattern constant();
// A constant of one element, equal to `expected` within the rounding of its type.
Pattern number(double expected);
// The operands of Add and Mul match in either order.
Pattern op(PointwiseKind kind, std::vector<Pattern> operands);
// A reduction over the last axis alone.
Pattern row_reduction(ReduceKind kind, Pattern operand);

}  // namespace fuseline::match
