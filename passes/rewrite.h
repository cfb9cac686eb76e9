#pragma once

#include <span>

#include "ops/builder.h"
#include "passes/pass.h"

namespace fuseline {

// A local rewrite of the value of a single-result node. It returns an equal value, built with
// `builder` from values that `root` depends on, or null to leave it. It need not clean up: whatever
// it matched survives exactly as long as something else uses it.
using Rule = Value* (*)(Value * root, Builder& builder, PassContext& context);

// Applies the rules until none fires. Rules that would fire for ever are an internal error.
void apply_rules(std::span<const Rule> rules, Graph& graph, PassContext& context);

// A pass that puts its expansion in the place of each op that has one, and that the back end has no
// kernel for, so that the parts can fuse with their neighbours.
void expand_ops(Graph& graph, PassContext& context);

}  // namespace fuseline
