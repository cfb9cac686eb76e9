#pragma once

#include "tests/random/model_draft.h"

namespace fuseline {

struct RandomAttention {
  Term result;
  bool is_causal;
};

// An attention layer over the last axis but one of `x`, from its projections to its residual.
RandomAttention random_attention(ModelDraft& draft, const Term& x);

}  // namespace fuseline
