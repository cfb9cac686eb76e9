#pragma once

#include "fuseline/tensor.h"

namespace fuseline {

// `copy` is a host tensor that was just made from a model's weights, and is never written again.
// Gives it back, or an equal one that is already held. So a model that is compiled many times, for
// other sizes or in other sessions, has one of each folded or packed weight.
Tensor shared_copy(const Tensor& copy);

}  // namespace fuseline
