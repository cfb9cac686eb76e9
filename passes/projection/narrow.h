#pragma once

#include "ops/builder.h"
#include "passes/capabilities.h"

namespace fuseline {

// The projection that `value` is made from, if all else that goes into it are channel weights.
const Node* projection_under(const Value* value);

// Whether a projected `gate` is better computed than stored, by the kernel that projects the
// `gated` value. That kernel then reads the gate's operand, which a residual often needs anyway.
bool joins_next_projection(const Value* gate, const Value* gated, const Capabilities& capabilities);

// `value` [..., R, S, C] as [C, ..., R, S], which a fused projection writes as planes even if C is
// too few channels for it. Null if no such kernel can give `value`.
Value* project_into_planes(Value* value, Builder& builder, const Capabilities& capabilities);

}  // namespace fuseline
