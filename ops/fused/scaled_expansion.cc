// The ops of scaled.h in terms of others.
#include <cmath>
#include <numbers>

#include "ops/fused/planes.h"
#include "ops/fused/scaled.h"
#include "ops/weights.h"

namespace fuseline {
namespace {

Value* with_number(Builder& builder, PointwiseKind kind, Value* x, double number) {
  return builder.pointwise(kind, {x, builder.scalar(ElementType::kFloat32, number)});
}

// [..., C] -> float32 [..., blocks, C / blocks]
Value* in_blocks(Builder& builder, Value* x, std::int64_t blocks) {
  Shape shape = x->shape();
  shape.back() = shape.back().constant() / blocks;
  shape.insert(shape.end() - 1, blocks);
  return builder.cast(builder.reshape(x, shape), ElementType::kFloat32);
}

// x times `base` to the power of each block's shift, in float32.
Value* spell_shift(Builder& builder, Value* x, Value* exponents, int least, double base) {
  using enum PointwiseKind;
  const std::int64_t blocks = exponents->shape().back().constant();
  Value* power = with_number(builder, kSub, in_blocks(builder, exponents, blocks), kExponentBias);
  Value* wanted =
      with_number(builder, kMin, with_number(builder, kMax, power, least), kTopExponent);
  Value* shift = builder.pointwise(
      kSelect, {with_number(builder, kLessOrEqual, power, kExponentBias),
                with_number(builder, kMin, builder.sub(wanted, power), kMostShift),
                builder.scalar(ElementType::kFloat32, 0)});
  Value* factors = builder.pointwise(kPow, {builder.scalar(ElementType::kFloat32, base), shift});
  return builder.reshape(builder.mul(in_blocks(builder, x, blocks), factors), x->shape());
}

}  // namespace

Values PeakExponents::expand(Builder& builder, const Values& operands) const {
  using enum PointwiseKind;
  Value* x = operands[0];
  Shape shape = x->shape();
  shape.back() = shape.back().constant() / block;
  Value* blocks = in_blocks(builder, x, shape.back().constant());
  Value* numbers = builder.pointwise(kSelect, {builder.pointwise(kEqual, {blocks, blocks}), blocks,
                                               builder.scalar(ElementType::kFloat32, 0)});
  Value* logarithm = builder.pointwise(kLog, {peaks_along(builder, numbers, x->rank())});
  Value* biased = with_number(
      builder, kAdd, with_number(builder, kMul, logarithm, std::numbers::log2e), kExponentBias);
  biased = with_number(builder, kMin, with_number(builder, kMax, biased, 0), 255);
  return {builder.reshape(builder.cast(biased, ElementType::kUInt8), shape)};
}

Values ScaleToHalf::expand(Builder& builder, const Values& operands) const {
  return {builder.cast(spell_shift(builder, operands[0], operands[1], least, 2),
                       ElementType::kFloat16)};
}

Values Unscale::expand(Builder& builder, const Values& operands) const {
  return {spell_shift(builder, operands[0], operands[1], least, 0.5)};
}

// It takes every line to be odd.
Values ScaledContract::expand(Builder& builder, const Values& operands) const {
  using enum PointwiseKind;
  const Types types = infer(types_of(operands));
  const auto as_rows = [&](Value* planes, Shape rows) {
    rows.back() = planes->shape().front();
    return builder.emit(FromPlanes{rows}, {planes});
  };
  const auto true_planes = [&](Value* planes, Value* exponents) {
    Value* values =
        spell_shift(builder, as_rows(planes, exponents->shape()), exponents, kLeastExponent, 0.5);
    values = with_number(builder, kMul, values, std::ldexp(1, -kTypicalExponent));
    return builder.emit(ToPlanes{}, {values});
  };
  Value* planes = builder.emit(
      matmul, {true_planes(operands[0], operands[1]), true_planes(operands[2], operands[3])});
  Value* sums = as_rows(planes, types[kUnits].shape);
  Value* peaks = peaks_along(builder, sums, sums->rank() - 1);
  Value* units = with_number(
      builder, kMax, with_number(builder, kMul, peaks, std::ldexp(1, -kTopExponent)), 0x1p-126);
  Value* odd = builder.scalar(ElementType::kBool, 1);
  return {builder.emit(ToPlanes{}, {builder.cast(builder.div(sums, units), ElementType::kFloat16)}),
          units, builder.broadcast(odd, types[kOddLhs].shape),
          builder.broadcast(odd, types[kOddRhs].shape)};
}

}  // namespace fuseline
