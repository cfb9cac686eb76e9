#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "graph/type.h"

namespace fuseline {

// Reads a tensor from the file that `fields` (location, offset and length) describe, which must lie
// inside `folder`.
Tensor read_external_data(const std::filesystem::path& folder,
                          const std::map<std::string, std::string>& fields, ElementType type,
                          const Extents& shape);

}  // namespace fuseline
