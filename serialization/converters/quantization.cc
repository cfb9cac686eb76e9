// Linear quantization, spelled out. Such models run and are right, but no faster than in float32.
#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"

namespace fuseline {
namespace {

// A scale or a zero point, laid out to broadcast over input 0.
Value* spread_parameter(Conversion& node, Value* parameter) {
  const Value* x = node.input(0);
  if (element_count(parameter->shape()) == 1) return node.reshape(parameter, {});
  const int axis = resolve_axis(node.integer("axis", 1), x->rank());
  const std::int64_t block = node.integer("block_size", 0);
  if (block <= 0) return node.along(parameter, axis, x->rank());
  require_rank(parameter, x->rank(), x->rank());
  return node.slice(lower_repeat(node, parameter, axis, block), axis, 0, x->shape()[axis]);
}

ElementType stated_type(const Conversion& node, const char* attribute, ElementType fallback) {
  const std::int64_t code = node.integer(attribute, 0);
  return code != 0 ? element_type_from_onnx(code) : fallback;
}

// The final cast saturates.
Value* quantize(Conversion& node, Value* x, Value* scale, Value* zero_point, ElementType type) {
  if (!is_integer(type)) unsupported("quantizing to ", name_of(type), " is not supported");
  Value* steps = node.widened(node.unary(PointwiseKind::kRound, node.div(x, scale)));
  if (zero_point != nullptr) steps = node.add(steps, node.cast(zero_point, steps->element()));
  return node.cast(steps, type);
}

Values convert_quantize_linear(Conversion& node) {
  Value* scale = spread_parameter(node, node.input(1));
  Value* zero_point = node.optional_input(2);
  if (zero_point != nullptr) zero_point = spread_parameter(node, zero_point);
  const ElementType precision = stated_type(node, "precision", scale->element());
  const ElementType type = zero_point != nullptr
                               ? zero_point->element()
                               : stated_type(node, "output_dtype", ElementType::kUInt8);
  return {quantize(node, node.cast(node.input(0), precision), node.cast(scale, precision),
                   zero_point, type)};
}

Values convert_dequantize_linear(Conversion& node) {
  const auto as_float = [&](Value* x) { return node.cast(x, ElementType::kFloat32); };
  Value* x = as_float(node.input(0));
  if (Value* zero_point = node.optional_input(2)) {
    x = node.sub(x, as_float(spread_parameter(node, zero_point)));
  }
  return {node.cast(node.mul(x, as_float(spread_parameter(node, node.input(1)))),
                    stated_type(node, "output_dtype", node.input(1)->element()))};
}

// The range always includes zero. One that holds nothing else has scale 1.
Values convert_dynamic_quantize_linear(Conversion& node) {
  Value* x = node.input(0);
  Value* zero = node.number(x, 0);
  const auto bound = [&](ReduceKind reduction, PointwiseKind kind) {
    return node.pointwise(
        kind, {node.reshape(node.reduce(reduction, x, axes_between(0, x->rank())), {}), zero});
  };
  Value* lowest = bound(ReduceKind::kMin, PointwiseKind::kMin);
  Value* width = node.sub(bound(ReduceKind::kMax, PointwiseKind::kMax), lowest);
  Value* scale =
      node.select(node.equal(width, zero), node.number(x, 1), node.div(width, node.number(x, 255)));
  Value* zero_point = quantize(node, node.sub(zero, lowest), scale, nullptr, ElementType::kUInt8);
  return {quantize(node, x, scale, zero_point, ElementType::kUInt8), scale, zero_point};
}

// A vector of zero points is for the rows on the left, and for the columns on the right.
Values convert_matmul_integer(Conversion& node) {
  const auto centered = [&](int side) {
    Value* x = node.cast(node.input(side), ElementType::kInt32);
    Value* zero_point = node.optional_input(side + 2);
    if (zero_point == nullptr) return x;
    if (element_count(zero_point->shape()) == 1) zero_point = node.reshape(zero_point, {});
    if (side == 0 && zero_point->rank() == 1) zero_point = node.insert_axis(zero_point, 1);
    return node.sub(x, node.cast(zero_point, ElementType::kInt32));
  };
  return {lower_matmul(node, centered(0), centered(1))};
}

}  // namespace

OpFamily quantization_ops() {
  return {
      {"DequantizeLinear", convert_dequantize_linear, 3, "axis block_size output_dtype"},
      {"DynamicQuantizeLinear", convert_dynamic_quantize_linear},
      {"MatMulInteger", convert_matmul_integer, 4},
      {"QuantizeLinear", convert_quantize_linear, 3,
       "axis block_size output_dtype precision saturate"},
  };
}

}  // namespace fuseline
