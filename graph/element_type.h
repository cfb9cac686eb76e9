#pragma once

#include <cstdint>

#include "fuseline/tensor.h"

namespace fuseline {

// "float32", "int64", "bool" and so on.
const char* name_of(ElementType type);

bool is_real(ElementType type);
bool is_signed_integer(ElementType type);
bool is_unsigned_integer(ElementType type);
inline bool is_integer(ElementType type) {
  return is_signed_integer(type) || is_unsigned_integer(type);
}
// float16 or bfloat16.
inline bool is_half(ElementType type) { return is_real(type) && size_of(type) == 2; }

// Conversions between float and the bits of the 16-bit types. Narrowing rounds to nearest even.
float float16_to_float(std::uint16_t bits);
std::uint16_t float_to_float16(float value);
float bfloat16_to_float(std::uint16_t bits);
std::uint16_t float_to_bfloat16(float value);

}  // namespace fuseline
