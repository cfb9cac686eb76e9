// NumPy's .npy encoding of one array.
#pragma once

#include <string>
#include <string_view>

#include "fuseline/tensor.h"

namespace fuseline {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// Takes versions 1 to 3, in either byte order and either order of axes.
Tensor parse_npy(std::string_view bytes);
// What comes before the data of `tensor`, which must not be bfloat16.
std::string npy_preamble(const Tensor& tensor);

}  // namespace fuseline
