// How often a loop runs, so that its rows have a size and no trip waits for a condition.
#pragma once

#include <optional>

#include "serialization/import/conversion.h"
#include "serialization/import/region.h"

namespace fuseline {

// In both, `go` is the condition that the loop starts with, and `initial` its carried values.

// For a loop whose condition is that a counter, which steps by one, is below a size. `body` has the
// inputs of a Loop's body, and `next` is what a trip gives: its condition, then the carried values.
std::optional<Dim> counted_trips(Conversion& node, Value* go, const Values& initial, Region& body,
                                 const Values& next);

// For any loop: an int64 scalar, from a Loop that runs only what its condition depends on.
// `body` and `operands` are those of a Loop with so many carried values.
Value* count_trips_by_running(Conversion& node, const Graph& body, const Values& operands,
                              int carried);

}  // namespace fuseline
