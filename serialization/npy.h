// NumPy's .npy encoding of one array.
#pragma once

#include <string>
#include <string_view>

#include "fuseline/tensor.h"

namespace fuseline {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// Takes versions 1 to 3, in either byte order and either order of axes.
Tensor parse_npy(std::string_view bytes);
// The tensor must not be bfloat16.
std::string serialize_npy(const Tensor& tensor);

}  // namespace fuseline
