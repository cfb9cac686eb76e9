#include "ops/fused/scaled_spelling.h"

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

Value* spell_exponents(Builder& builder, Value* x, std::int64_t block) {
  using enum PointwiseKind;
  Shape shape = x->shape();
  shape.back() = shape.back().constant() / block;
  Value* blocks = in_blocks(builder, x, shape.back().constant());
  Value* numbers = builder.pointwise(kSelect, {builder.pointwise(kEqual, {blocks, blocks}), blocks,
                                               builder.scalar(ElementType::kFloat32, 0)});
  Value* logarithm = builder.pointwise(kLog, {peaks_along(builder, numbers, x->rank())});
  Value* biased = with_number(
      builder, kAdd, with_number(builder, kMul, logarithm, std::numbers::log2e), kExponentBias);
  biased = with_number(builder, kMin, with_number(builder, kMax, biased, 0), 255);
  return builder.reshape(builder.cast(biased, ElementType::kUInt8), shape);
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

Values spell_contraction(Builder& builder, const ScaledContract& op, const Values& operands) {
  using enum PointwiseKind;
  const Types types = op.infer(types_of(operands));
  const auto as_rows = [&](Value* planes, Shape rows) {
    rows.back() = planes->shape().front();
    return builder.emit(FromPlanes{rows}, {planes});
  };
  const auto true_planes = [&](Value* planes, Value* exponents) {
    Value* values = spell_shift(builder, as_rows(planes, exponents->shape()), exponents,
                                ScaledContract::kLeastExponent, 0.5);
    values = with_number(builder, kMul, values, std::ldexp(1, -ScaledContract::kTypicalExponent));
    return builder.emit(ToPlanes{}, {values});
  };
  Value* matmul = builder.emit(
      op.matmul, {true_planes(operands[0], operands[1]), true_planes(operands[2], operands[3])});
  Value* sums = as_rows(matmul, types[ScaledContract::kUnits].shape);
  Value* peaks = peaks_along(builder, sums, sums->rank() - 1);
  Value* units = with_number(
      builder, kMax, with_number(builder, kMul, peaks, std::ldexp(1, -kTopExponent)), 0x1p-126);
  Value* odd = builder.scalar(ElementType::kBool, 1);
  return {builder.emit(ToPlanes{}, {builder.cast(builder.div(sums, units), ElementType::kFloat16)}),
          units, builder.broadcast(odd, types[ScaledContract::kOddLhs].shape),
          builder.broadcast(odd, types[ScaledContract::kOddRhs].shape)};
}

}  // namespace

Values spell_out_scaling(Builder& builder, const Op& op, const Values& operands) {
  if (const auto* exponents = op.as<PeakExponents>()) {
    return {spell_exponents(builder, operands[0], exponents->block)};
  }
  if (const auto* up = op.as<ScaleToHalf>()) {
    return {builder.cast(spell_shift(builder, operands[0], operands[1], up->least, 2),
                         ElementType::kFloat16)};
  }
  if (const auto* down = op.as<Unscale>()) {
    return {spell_shift(builder, operands[0], operands[1], down->least, 0.5)};
  }
  const auto* contraction = op.as<ScaledContract>();
  return contraction != nullptr ? spell_contraction(builder, *contraction, operands) : Values();
}

}  // namespace fuseline
