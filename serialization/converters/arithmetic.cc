// Pointwise arithmetic, comparison, logic and casts.
#include <limits>

#include "ops/formulas.h"
#include "serialization/converters/converters.h"
#include "serialization/import/scope.h"

namespace fuseline {
namespace {

using enum PointwiseKind;

template <PointwiseKind kKind>
Values convert_direct(Conversion& node) {
  return {node.pointwise(kKind, node.inputs_from(0))};
}

template <PointwiseKind kKind>
Values convert_swapped(Conversion& node) {
  return {node.pointwise(kKind, {node.input(1), node.input(0)})};
}

template <PointwiseKind kKind>
Values convert_variadic(Conversion& node) {
  Value* result = node.input(0);
  for (Value* next : node.inputs_from(1)) {
    result = node.pointwise(kKind, {result, next});
    node.scope().require_within_limits();
  }
  return {result};
}

Values convert_mean(Conversion& node) {
  Value* sum = node.widened(node.input(0));
  for (Value* next : node.inputs_from(1)) {
    sum = node.add(sum, node.widened(next));
    node.scope().require_within_limits();
  }
  Value* mean = node.div(sum, node.number(sum, static_cast<double>(node.inputs().size())));
  return {node.cast(mean, node.input(0)->element())};
}

Values convert_reciprocal(Conversion& node) {
  return {node.div(node.number(node.input(0), 1), node.input(0))};
}

Values convert_log(Conversion& node) {
  Value* from_scores = log_of_probability(node, node.input(0));
  return {from_scores != nullptr ? from_scores : node.unary(kLog, node.input(0))};
}

Values convert_mod(Conversion& node) {
  return {node.pointwise(node.flag("fmod") ? kRem : kMod, {node.input(0), node.input(1)})};
}

// The exponent may have any type; the result has that of the base.
Values convert_pow(Conversion& node) {
  const ElementType base = node.input(0)->element();
  const ElementType exponent = node.input(1)->element();
  ElementType common = base;
  if (base != exponent && is_real(base)) {
    common = is_half(base) ? ElementType::kFloat32 : base;
  } else if (base != exponent) {
    common = is_real(exponent) ? ElementType::kFloat64 : ElementType::kInt64;
  }
  Value* power =
      node.pointwise(kPow, {node.cast(node.input(0), common), node.cast(node.input(1), common)});
  return {node.cast(power, base)};
}

Values convert_bit_shift(Conversion& node) {
  const auto direction = node.required<std::string>("direction");
  if (direction != "LEFT" && direction != "RIGHT") invalid("no such direction: ", direction);
  return {node.pointwise(direction == "LEFT" ? kShiftLeft : kShiftRight,
                         {node.input(0), node.input(1)})};
}

Values convert_clip(Conversion& node) {
  Value* x = node.input(0);
  const auto bound = [&](PointwiseKind kind, const char* attribute, int input) {
    Value* limit = node.optional_input(input);
    if (const std::optional<float> value = node.find<float>(attribute)) {
      limit = node.number(x, *value);
    }
    if (limit != nullptr) x = node.pointwise(kind, {x, node.reshape(limit, {})});
  };
  bound(kMax, "min", 1);
  bound(kMin, "max", 2);
  return {x};
}

Values convert_is_nan(Conversion& node) {
  return {node.unary(kNot, node.equal(node.input(0), node.input(0)))};
}

Values convert_is_inf(Conversion& node) {
  constexpr double kInfinite = std::numeric_limits<double>::infinity();
  Value* x = node.input(0);
  require_real(x->type());
  const bool positive = node.flag("detect_positive", true);
  const bool negative = node.flag("detect_negative", true);
  if (!positive && !negative) return {node.filled(ElementType::kBool, x->shape(), 0)};
  if (positive && negative) x = node.unary(kAbs, x);
  return {node.equal(x, node.number(x, positive ? kInfinite : -kInfinite))};
}

Values convert_cast(Conversion& node) {
  return {node.cast(node.input(0), element_type_from_onnx(node.required<std::int64_t>("to")))};
}

Values convert_cast_like(Conversion& node) {
  return {node.cast(node.input(0), node.input(1)->element())};
}

Values convert_identity(Conversion& node) { return {node.input(0)}; }

}  // namespace

OpFamily arithmetic_ops() {
  return {
      {"Abs", convert_direct<kAbs>},
      {"Acos", convert_direct<kAcos>},
      {"Acosh", convert_direct<kAcosh>},
      {"Add", convert_direct<kAdd>, 2},
      {"And", convert_direct<kAnd>, 2},
      {"Asin", convert_direct<kAsin>},
      {"Asinh", convert_direct<kAsinh>},
      {"Atan", convert_direct<kAtan>},
      {"Atanh", convert_direct<kAtanh>},
      {"BitShift", convert_bit_shift, 2, "direction"},
      {"BitwiseAnd", convert_direct<kAnd>, 2},
      {"BitwiseNot", convert_direct<kComplement>},
      {"BitwiseOr", convert_direct<kOr>, 2},
      {"BitwiseXor", convert_direct<kXor>, 2},
      {"Cast", convert_cast, 1, "round_mode saturate to"},
      {"CastLike", convert_cast_like, 2, "round_mode saturate"},
      {"Ceil", convert_direct<kCeil>},
      {"Clip", convert_clip, 3, "max min"},
      {"Cos", convert_direct<kCos>},
      {"Cosh", convert_direct<kCosh>},
      {"Div", convert_direct<kDiv>, 2},
      {"Equal", convert_direct<kEqual>, 2},
      {"Erf", convert_direct<kErf>},
      {"Exp", convert_direct<kExp>},
      {"Floor", convert_direct<kFloor>},
      {"Greater", convert_swapped<kLess>, 2},
      {"GreaterOrEqual", convert_swapped<kLessOrEqual>, 2},
      {"Identity", convert_identity},
      {"IsInf", convert_is_inf, 1, "detect_negative detect_positive"},
      {"IsNaN", convert_is_nan},
      {"Less", convert_direct<kLess>, 2},
      {"LessOrEqual", convert_direct<kLessOrEqual>, 2},
      {"Log", convert_log},
      {"Max", convert_variadic<kMax>, kAnyCount},
      {"Mean", convert_mean, kAnyCount},
      {"Min", convert_variadic<kMin>, kAnyCount},
      {"Mod", convert_mod, 2, "fmod"},
      {"Mul", convert_direct<kMul>, 2},
      {"Neg", convert_direct<kNeg>},
      {"Not", convert_direct<kNot>},
      {"Or", convert_direct<kOr>, 2},
      {"Pow", convert_pow, 2},
      {"Reciprocal", convert_reciprocal},
      {"Relu", convert_direct<kRelu>},
      {"Round", convert_direct<kRound>},
      {"Sigmoid", convert_direct<kSigmoid>},
      {"Sign", convert_direct<kSign>},
      {"Sin", convert_direct<kSin>},
      {"Sinh", convert_direct<kSinh>},
      {"Softplus", convert_direct<kSoftplus>},
      {"Sqrt", convert_direct<kSqrt>},
      {"Sub", convert_direct<kSub>, 2},
      {"Sum", convert_variadic<kAdd>, kAnyCount},
      {"Tan", convert_direct<kTan>},
      {"Tanh", convert_direct<kTanh>},
      {"Where", convert_direct<kSelect>, 3},
      {"Xor", convert_direct<kXor>, 2},
  };
}

}  // namespace fuseline
