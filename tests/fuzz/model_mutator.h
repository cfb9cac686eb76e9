#pragma once

#include <string>
#include <string_view>

namespace fuseline {

// A serialized model with one random change to a size, a type, a constant, an attribute or a node.
// Empty if `bytes` are not a model.
std::string mutated_model(std::string_view bytes, unsigned seed);

}  // namespace fuseline
