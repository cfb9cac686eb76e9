// The windows that a node's attributes state, and the places that their taps cover.
#pragma once

#include <vector>

#include "ops/window.h"
#include "serialization/import/conversion.h"

namespace fuseline {

using Windows = std::vector<Window>;

// An attribute of `count` entries, none less than `fallback`.
Extents spatial_attribute(const Conversion& node, const char* name, std::int64_t fallback,
                          std::size_t count);

// The attribute of that name, for the spatial axes of input 0.
Extents kernel_shape(const Conversion& node);

// Of these sizes, with the padding that is stated.
Windows stated_windows(const Conversion& node, const Extents& sizes);

// MaxPool's second output: where in all of `x` each window first has the value `largest`.
Value* lower_pool_indices(Conversion& node, Value* x, Value* largest, const Windows& windows);

}  // namespace fuseline
