#include "graph/element_type.h"

#include <array>
#include <bit>
#include <cmath>

namespace fuseline {
namespace {

enum class Family : std::uint8_t { kBool, kSigned, kUnsigned, kReal };

struct ElementTraits {
  const char* name;
  int bytes;
  Family family;
};

// In the order of ElementType.
constexpr std::array<ElementTraits, 13> kElementTraits = {{
    {"bool", 1, Family::kBool},
    {"int8", 1, Family::kSigned},
    {"int16", 2, Family::kSigned},
    {"int32", 4, Family::kSigned},
    {"int64", 8, Family::kSigned},
    {"uint8", 1, Family::kUnsigned},
    {"uint16", 2, Family::kUnsigned},
    {"uint32", 4, Family::kUnsigned},
    {"uint64", 8, Family::kUnsigned},
    {"float16", 2, Family::kReal},
    {"bfloat16", 2, Family::kReal},
    {"float32", 4, Family::kReal},
    {"float64", 8, Family::kReal},
}};

const ElementTraits& traits_of(ElementType type) {
  return kElementTraits.at(static_cast<std::size_t>(type));
}

// Drops the low `bits` of `value`, rounding to nearest even.
std::uint32_t round_off(std::uint32_t value, int bits) {
  return (value + (1U << (bits - 1)) - 1 + ((value >> bits) & 1)) >> bits;
}

}  // namespace

int size_of(ElementType type) { return traits_of(type).bytes; }
const char* name_of(ElementType type) { return traits_of(type).name; }
bool is_real(ElementType type) { return traits_of(type).family == Family::kReal; }
bool is_signed_integer(ElementType type) { return traits_of(type).family == Family::kSigned; }
bool is_unsigned_integer(ElementType type) { return traits_of(type).family == Family::kUnsigned; }

float float16_to_float(std::uint16_t bits) {
  const std::uint32_t exponent = (bits >> 10) & 31;
  const std::uint32_t fraction = bits & 1023;
  const std::uint32_t wide_exponent = exponent == 31 ? 255 : exponent + 112;
  const float magnitude = exponent == 0
                              ? static_cast<float>(fraction) * 0x1p-24F
                              : std::bit_cast<float>(wide_exponent << 23 | fraction << 13);
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

std::uint16_t float_to_float16(float value) {
  const std::uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return sign | 0x7E00;
  if (magnitude >= 65520.0F) return sign | 0x7C00;
  if (magnitude < 0x1p-14F) return sign | static_cast<int>(std::nearbyint(magnitude * 0x1p24F));
  return sign | (round_off(std::bit_cast<std::uint32_t>(magnitude), 13) - (112 << 10));
}

float bfloat16_to_float(std::uint16_t bits) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16);
}

std::uint16_t float_to_bfloat16(float value) {
  return std::isnan(value) ? 0x7FC0 : round_off(std::bit_cast<std::uint32_t>(value), 16);
}

}  // namespace fuseline
