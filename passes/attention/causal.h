#pragma once

#include <optional>

#include "passes/attention/spelling.h"

namespace fuseline {

// A value that is `visible` for the keys up to `query + offset`, and `hidden` for the rest.
struct CausalChoice {
  Dim offset;
  double visible;
  double hidden;
};

// Whether `term` is such a value: any function of one comparison of the two positions.
std::optional<CausalChoice> as_causal(const AttentionTerm& term,
                                      const AttentionSpelling& attention);

}  // namespace fuseline
