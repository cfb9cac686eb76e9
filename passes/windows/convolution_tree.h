// A convolution with very many terms in each sum, as a tree of sums of shorter ones.
#pragma once

#include <functional>

#include "ops/builder.h"
#include "ops/window.h"

namespace fuseline {

// How many terms each result adds up. An open number of channels counts as one.
double summed_terms(const Convolution& op, const Value* weights);

// Gives the result of a convolution that is short enough, or else null. One term is short enough.
using ShortConvolution = std::function<Value*(const Convolution& op, Value* x, Value* weights)>;

Value* convolve_in_parts(Builder& builder, const ShortConvolution& leaf, const Convolution& op,
                         Value* x, Value* weights);

}  // namespace fuseline
