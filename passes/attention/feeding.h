#pragma once

#include "passes/attention/spelling.h"

namespace fuseline {

// Rewrites the projections before and after an attention, so that no kernel comes between them and
// it. `attention` then names the new values.
//   - A Transpose of the rows before the first or after the last becomes the attention's layout.
//   - A gate that the last can compute is left to it.
//   - A projected bias is written as planes, one for each head.
//   - Beside such a bias, the scale moves to the projection of the queries, where it is free.
void feed_from_projections(AttentionSpelling& attention, Builder& builder,
                           const PassContext& context);

}  // namespace fuseline
