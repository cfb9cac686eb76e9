// Linear quantization, spelled out.
#include <algorithm>

#include "graph/host_tensor.h"
#include "ops/source.h"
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

// A scale or a zero point of a product's operand: a vector is for the rows on the left, and for the
// columns on the right.
Value* spread_over_matrix(Conversion& node, Value* parameter, bool is_left) {
  if (element_count(parameter->shape()) == 1) return node.reshape(parameter, {});
  return is_left && parameter->rank() == 1 ? node.insert_axis(parameter, 1) : parameter;
}

// The same of a convolution: a vector runs along `axis`.
Value* spread_over_channels(Conversion& node, Value* parameter, int axis) {
  if (element_count(parameter->shape()) == 1) return node.reshape(parameter, {});
  return node.along(parameter, axis, node.input(0)->rank());
}

// Integers, and their zero point or null.
struct Quantized {
  Value* steps;
  Value* zero_point;
};

// The same values as a matrix of int8 steps, with an int32 zero point that is null if it is zero.
Quantized as_signed_matrix(Conversion& node, const Quantized& x, bool is_left) {
  const bool is_unsigned = x.steps->element() == ElementType::kUInt8;
  if (!is_unsigned && x.steps->element() != ElementType::kInt8) {
    invalid("an operand must be int8 or uint8, not ", name_of(x.steps->element()));
  }
  require_rank(x.steps, 1);
  Value* steps = x.steps->rank() > 1 ? x.steps : node.insert_axis(x.steps, is_left ? 0 : 1);
  Value* zero_point =
      x.zero_point == nullptr
          ? node.scalar(ElementType::kInt32, 0)
          : node.cast(spread_over_matrix(node, x.zero_point, is_left), ElementType::kInt32);
  if (is_unsigned) {
    steps = node.cast(node.sub(steps, node.number(steps, 128)), ElementType::kInt8);  // It wraps.
    zero_point = node.sub(zero_point, node.number(zero_point, 128));
  }
  const Tensor* known = constant_of(zero_point);
  const bool is_zero =
      known != nullptr && std::ranges::count(integers_of(*known), 0) == known->size();
  return {steps, is_zero ? nullptr : zero_point};
}

// The sum of (a - p) (b - q) is that of a b, less p times that of b, less q times that of a - p. So
// the product itself is one of bytes.
Value* integer_matmul(Conversion& node, const Quantized& left, const Quantized& right) {
  const auto [a, p] = as_signed_matrix(node, left, true);
  const auto [b, q] = as_signed_matrix(node, right, false);
  Value* sums = lower_matmul(node, a, b, ElementType::kInt32);
  if (p != nullptr) {
    Value* totals =
        node.reduce(ReduceKind::kSum, node.cast(b, ElementType::kInt32), {b->rank() - 2});
    sums = node.sub(sums, node.mul(p, totals));
  }
  if (q != nullptr) {
    Value* centered = node.cast(a, ElementType::kInt32);
    if (p != nullptr) centered = node.sub(centered, p);
    Value* totals = node.reduce(ReduceKind::kSum, centered, {centered->rank() - 1});
    sums = node.sub(sums, node.mul(q, totals));
  }
  if (left.steps->rank() == 1) sums = node.remove_axis(sums, sums->rank() - 2);
  return right.steps->rank() == 1 ? node.remove_axis(sums, sums->rank() - 1) : sums;
}

// Convolution takes only reals, and float64 holds every such sum exactly.
Value* integer_convolution(Conversion& node, const Quantized& input, const Quantized& weights) {
  const auto centered = [&](const Quantized& x, int axis) {
    Value* steps = node.cast(x.steps, ElementType::kFloat64);
    if (x.zero_point == nullptr) return steps;
    return node.sub(
        steps, node.cast(spread_over_channels(node, x.zero_point, axis), ElementType::kFloat64));
  };
  Value* x = centered(input, 1);
  return node.cast(lower_convolution(node, x, centered(weights, 0)), ElementType::kInt32);
}

Values convert_matmul_integer(Conversion& node) {
  return {integer_matmul(node, {node.input(0), node.optional_input(2)},
                         {node.input(1), node.optional_input(3)})};
}

Values convert_conv_integer(Conversion& node) {
  return {integer_convolution(node, {node.input(0), node.optional_input(2)},
                              {node.input(1), node.optional_input(3)})};
}

// The QLinear ops take two operands as (steps, scale, zero point), and then the result's scale and
// zero point. `sums` count in the product of the operands' scales.
Value* requantize(Conversion& node, Value* sums, Value* first_scale, Value* second_scale) {
  const auto as_float = [&](Value* x) { return node.cast(x, ElementType::kFloat32); };
  Value* unit = node.mul(as_float(first_scale), as_float(second_scale));
  return quantize(node, node.mul(as_float(sums), unit), as_float(node.reshape(node.input(6), {})),
                  node.reshape(node.input(7), {}), node.input(7)->element());
}

Values convert_qlinear_matmul(Conversion& node) {
  Value* sums =
      integer_matmul(node, {node.input(0), node.input(2)}, {node.input(3), node.input(5)});
  return {requantize(node, sums, spread_over_matrix(node, node.input(1), true),
                     spread_over_matrix(node, node.input(4), false))};
}

Values convert_qlinear_conv(Conversion& node) {
  Value* sums =
      integer_convolution(node, {node.input(0), node.input(2)}, {node.input(3), node.input(5)});
  if (Value* bias = node.optional_input(8)) {
    sums = node.add(sums, node.along(bias, 1, sums->rank()));
  }
  return {requantize(node, sums, node.reshape(node.input(1), {}),
                     spread_over_channels(node, node.input(4), 1))};
}

}  // namespace

OpFamily quantization_ops() {
  constexpr const char* kConvolution = "auto_pad dilations group kernel_shape pads strides";
  constexpr const char* kLimit = "at most 3 spatial axes";
  return {
      {"ConvInteger", convert_conv_integer, 4, kConvolution, kLimit},
      {"DequantizeLinear", convert_dequantize_linear, 3, "axis block_size output_dtype"},
      {"DynamicQuantizeLinear", convert_dynamic_quantize_linear},
      {"MatMulInteger", convert_matmul_integer, 4},
      {"QLinearConv", convert_qlinear_conv, 9, kConvolution, kLimit},
      {"QLinearMatMul", convert_qlinear_matmul, 8},
      {"QuantizeLinear", convert_quantize_linear, 3,
       "axis block_size output_dtype precision saturate"},
  };
}

}  // namespace fuseline
