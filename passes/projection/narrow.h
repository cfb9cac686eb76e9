#pragma once

#include "ops/builder.h"
#include "passes/capabilities.h"

namespace fuseline {

// The projection that `value` is made from, if all else that goes into it are channel weights.
const Node* projection_under(const Value* value);

// `value` [..., R, S, C] as [C, ..., R, S], which a fused projection writes as planes even if C is
// too few channels for it. Null if no such kernel can give `value`.
Value* project_into_planes(Value* value, Builder& builder, const Capabilities& capabilities);

}  // namespace fuseline
