#include "backends/cuda/codegen/expression.h"

#include <array>
#include <bit>

#include "absl/strings/str_format.h"
#include "graph/host_tensor.h"

namespace fuseline::cuda {

const char* storage_type_name(ElementType type) {
  constexpr std::array kNames = {"bool",     "int8_t",   "int16_t",  "int32_t",  "int64_t",
                                 "uint8_t",  "uint16_t", "uint32_t", "uint64_t", "Half",
                                 "BFloat16", "float",    "double"};
  return kNames.at(static_cast<std::size_t>(type));
}

const char* compute_type_name(ElementType type) {
  return is_half(type) ? "float" : storage_type_name(type);
}

std::string literal(const Tensor& tensor, std::int64_t index) {
  const char* type = compute_type_name(tensor.type());
  if (!is_real(tensor.type())) {
    return absl::StrFormat("%s(%#xULL)", type,
                           static_cast<std::uint64_t>(integer_at(tensor, index)));
  }
  const double value = real_at(tensor, index);
  if (std::isfinite(value)) return absl::StrFormat("%s(%a)", type, value);
  return absl::StrFormat("%s(__uint_as_float(%#xU))", type,
                         std::bit_cast<std::uint32_t>(static_cast<float>(value)));
}

}  // namespace fuseline::cuda
