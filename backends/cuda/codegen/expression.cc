#include "backends/cuda/codegen/expression.h"

#include <array>
#include <bit>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "graph/host_tensor.h"
#include "ops/pointwise.h"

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

std::string elementwise_expression(const Node& node, std::span<const std::string> operands) {
  const std::string arguments = absl::StrJoin(operands, ", ");
  if (const auto* cast = node.as<Cast>()) {
    return absl::StrCat("cast<", storage_type_name(cast->to), ">(", arguments, ")");
  }
  const auto* pointwise = node.as<Pointwise>();
  if (pointwise == nullptr) internal_error(node.op().name(), " is not an elementwise op");
  return absl::StrCat("scalar::", scalar_function_name(pointwise->kind), "<",
                      compute_type_name(node.operands().back()->element()), ">(", arguments, ")");
}

}  // namespace fuseline::cuda
