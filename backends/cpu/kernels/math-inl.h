// float32 vectors, and functions on them that hold for every argument, NaN and infinities included.
// Like Highway's own headers, this one is included once for each instruction set.
#if defined(FUSELINE_CPU_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSELINE_CPU_MATH_INL_H
#undef FUSELINE_CPU_MATH_INL_H
#else
#define FUSELINE_CPU_MATH_INL_H
#endif

#include <array>
#include <cstdint>
#include <limits>
#include <numbers>

#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace fuseline::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr int kLanes = hn::MaxLanes(kFloats);
constexpr float kInfinity = std::numeric_limits<float>::infinity();
using Floats = hn::Vec<hn::ScalableTag<float>>;

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store(Floats values, float* to) { hn::StoreU(values, kFloats, to); }

// The first `count` lanes, and zeros after them. Touches no other memory.
HWY_INLINE Floats load_first(const float* from, std::int64_t count) {
  if (count >= kLanes) return load(from);
#if HWY_MEM_OPS_MIGHT_FAULT
  std::array<float, kLanes> lanes = {};
  hn::SafeCopyN(count, kFloats, from, lanes.data());
  return load(lanes.data());
#else
  return hn::MaskedLoad(hn::FirstN(kFloats, count), kFloats, from);
#endif
}

HWY_INLINE void store_first(Floats values, float* to, std::int64_t count) {
  if (count >= kLanes) {
    store(values, to);
    return;
  }
#if HWY_MEM_OPS_MIGHT_FAULT
  std::array<float, kLanes> lanes;
  store(values, lanes.data());
  hn::SafeCopyN(count, kFloats, lanes.data(), to);
#else
  hn::BlendedStore(values, hn::FirstN(kFloats, count), kFloats, to);
#endif
}

// The coefficients stand lowest power first.
template <class... Rest>
HWY_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return hn::MulAdd(polynomial(x, rest...), x, splat(first));
  }
}

HWY_INLINE Floats keep_nan(Floats x, Floats result) {
  return hn::IfThenElse(hn::IsNaN(x), x, result);
}

// It passes NaN on. So do x86's minimum and maximum, from their second operand.
template <class Vector>
HWY_INLINE Vector bounded(Vector x, Vector lowest, Vector highest) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  return hn::Min(highest, hn::Max(lowest, x));
#else
  x = hn::IfThenElse(x < lowest, lowest, x);
  return hn::IfThenElse(highest < x, highest, x);
#endif
}

HWY_INLINE Floats vector_exp(Floats x) {
  return keep_nan(x, hn::Exp(kFloats, hn::Min(x, splat(100))));
}

HWY_INLINE Floats vector_log(Floats x) {
  Floats result = hn::IfThenElse(x < splat(kInfinity), hn::Log(kFloats, x), x);
  result = hn::IfThenElse(x == splat(0), splat(-kInfinity), result);
  return hn::IfThenElse(x < splat(0), hn::NaN(kFloats), result);
}

// Adding it rounds to an integer, and leaves that integer's biased exponent in the lowest bits.
constexpr float kExponentRounder = 0x1.8p23F + 127;

// e^x = power * (1 + excess), for x above -87. From 88.4 on, the power is infinite.
struct ExpParts {
  Floats power;  // Of two.
  Floats excess;
};

HWY_INLINE ExpParts exp_parts(Floats x) {
  constexpr hn::ScalableTag<std::uint32_t> kBits;
  constexpr float kShortLn2 = 0x1.62e4p-1F;  // Its products with those integers are exact.
  constexpr auto kRestOfLn2 = static_cast<float>(std::numbers::ln2 - kShortLn2);
  const Floats biased =
      hn::Min(hn::MulAdd(x, splat(std::numbers::log2e_v<float>), splat(kExponentRounder)),
              splat(kExponentRounder + 128));
  const Floats n = biased - splat(kExponentRounder);
  const Floats r = hn::NegMulAdd(n, splat(kRestOfLn2), hn::NegMulAdd(n, splat(kShortLn2), x));
  // A minimax fit of e^r - 1 for |r| <= ln(2) / 2, with a relative error of 5e-7.
  const Floats square = r * r;
  const Floats fit = hn::MulAdd(polynomial(r, 0.04187257F, 0.00833807F), square,
                                polynomial(r, 0.49999404F, 0.16666831F));
  return {hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kBits, biased))),
          hn::MulAdd(square, fit, r)};
}

// Half the work of vector_exp, for activations. It gives zero below 2^-125, and infinity above
// 2^127.
HWY_INLINE Floats saturating_exp(Floats x) {
  const ExpParts parts = exp_parts(x);
  return hn::IfThenZeroElse(x < splat(-87), parts.power * (splat(1) + parts.excess));
}

// Works from e^(-2|x|) - 1, which loses nothing near zero.
HWY_INLINE Floats vector_tanh(Floats x) {
  const Floats size = hn::Abs(x);
  const ExpParts parts = exp_parts(hn::IfThenElse(size > splat(10), splat(10), size) * splat(-2));
  const Floats less_one = hn::MulAdd(parts.power, parts.excess, parts.power - splat(1));
  return hn::CopySign(less_one / (less_one + splat(2)), x);
}

HWY_INLINE Floats vector_sigmoid(Floats x) {
  return splat(1) / (splat(1) + saturating_exp(hn::Neg(x)));
}
HWY_INLINE Floats vector_silu(Floats x) { return x / (splat(1) + saturating_exp(hn::Neg(x))); }

HWY_INLINE Floats vector_softplus(Floats x) {
  const Floats excess = hn::Log1p(kFloats, vector_exp(hn::Neg(hn::Abs(x))));
  return keep_nan(x, hn::ZeroIfNegative(x) + excess);
}

// Taylor's series near zero, and Abramowitz and Stegun's formula 7.1.26 elsewhere.
HWY_INLINE Floats vector_erf(Floats x) {
  const Floats square = x * x;
  const Floats near = x * splat(2 * std::numbers::inv_sqrtpi_v<float>) *
                      polynomial(square, 1, -1.F / 3, 1.F / 10, -1.F / 42, 1.F / 216, -1.F / 1320);
  const Floats t = splat(1) / polynomial(hn::Abs(x), 1, 0.3275911F);
  const Floats tail =
      t * polynomial(t, 0.254829592F, -0.284496736F, 1.421413741F, -1.453152027F, 1.061405429F);
  const Floats far = hn::NegMulAdd(tail, saturating_exp(hn::Neg(square)), splat(1));
  return hn::IfThenElse(square < splat(0.25F), near, hn::CopySign(far, x));
}

// The logarithm of the normal distribution's tail is nearly a parabola. This minimax fit gives the
// tail to within 4e-8, and past 6 that is less.
HWY_INLINE Floats vector_gelu(Floats x) {
  const Floats size = hn::Abs(x);
  const ExpParts parts = exp_parts(
      size * polynomial(size, -0.797887862F, -0.318268448F, -0.0365057103F, 0.00510373013F,
                        -2.82097608e-4F, -3.99923956e-5F, 6.14016244e-6F));
  const Floats tail = hn::IfThenElseZero(
      size < splat(6), parts.power * hn::MulAdd(parts.excess, splat(0.5F), splat(0.5F)));
  return x * hn::IfThenElse(x < splat(0), tail, splat(1) - tail);
}

}  // namespace fuseline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
