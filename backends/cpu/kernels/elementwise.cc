#include "backends/cpu/kernels/elementwise.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/elementwise.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/cpu/kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fuseline::cpu::HWY_NAMESPACE {
namespace {

using Bool = std::uint8_t;

// Calls kApply on every kBlock elements of a run.
template <int kBlock, auto kApply, class Result, class... Operands>
HWY_INLINE void for_blocks(void* result, std::int64_t count, std::same_as<Run> auto... runs) {
  const std::int64_t last = count - kBlock;
  for (std::int64_t next = 0; next < count; next += kBlock) {
    const std::int64_t at = next < last ? next : last;
    kApply(static_cast<Result*>(result) + at,
           static_cast<const Operands*>(runs.data) + (at & runs.mask)...);
  }
}

template <int kBlock, auto kApply, class Result, class... Operands>
void blockwise(void* result, const Run& a, const Run& b, const Run& c, const Run& d,
               std::int64_t count) {
  if constexpr (sizeof...(Operands) == 1) {
    for_blocks<kBlock, kApply, Result, Operands...>(result, count, a);
  } else if constexpr (sizeof...(Operands) == 2) {
    for_blocks<kBlock, kApply, Result, Operands...>(result, count, a, b);
  } else if constexpr (sizeof...(Operands) == 3) {
    for_blocks<kBlock, kApply, Result, Operands...>(result, count, a, b, c);
  } else {
    for_blocks<kBlock, kApply, Result, Operands...>(result, count, a, b, c, d);
  }
}

// A loop of fixed length, which the compiler turns into whole vectors.
template <int kBlock, auto kFunction, class Result, class... Operands>
HWY_INLINE void map_scalars(Result* result, const Operands*... operands) {
#pragma omp simd
  for (int i = 0; i < kBlock; ++i) result[i] = kFunction(operands[i]...);
}

template <auto kFunction, class Result, class... Operands>
ElementKernel scalar_kernel() {
  constexpr int kBlock = kShortestRun / std::min({sizeof(Result), sizeof(Operands)...});
  return blockwise<kBlock, map_scalars<kBlock, kFunction, Result, Operands...>, Result,
                   Operands...>;
}

template <Floats (*kFunction)(Floats)>
HWY_INLINE void map_vector(float* result, const float* operand) {
  store(kFunction(load(operand)), result);
}

// Highway's sine and cosine hold for arguments of moderate size.
template <bool kIsSine>
HWY_INLINE void map_wave(float* result, const float* operand) {
  constexpr float kLargest = 30000;
  const Floats x = load(operand);
  if (hn::AllTrue(kFloats, hn::Abs(x) < splat(kLargest))) {
    store(kIsSine ? hn::Sin(kFloats, x) : hn::Cos(kFloats, x), result);
    return;
  }
  for (int i = 0; i < kLanes; ++i)
    result[i] = kIsSine ? std::sin(operand[i]) : std::cos(operand[i]);
}

// The functions that the compiler cannot vectorise by itself. Null for the others.
ElementKernel transcendental_kernel(PointwiseKind kind) {
  switch (kind) {
    case PointwiseKind::kExp:
      return blockwise<kLanes, map_vector<vector_exp>, float, float>;
    case PointwiseKind::kLog:
      return blockwise<kLanes, map_vector<vector_log>, float, float>;
    case PointwiseKind::kSin:
      return blockwise<kLanes, map_wave<true>, float, float>;
    case PointwiseKind::kCos:
      return blockwise<kLanes, map_wave<false>, float, float>;
    case PointwiseKind::kErf:
      return blockwise<kLanes, map_vector<vector_erf>, float, float>;
    case PointwiseKind::kTanh:
      return blockwise<kLanes, map_vector<vector_tanh>, float, float>;
    case PointwiseKind::kSigmoid:
      return blockwise<kLanes, map_vector<vector_sigmoid>, float, float>;
    case PointwiseKind::kSilu:
      return blockwise<kLanes, map_vector<vector_silu>, float, float>;
    case PointwiseKind::kGelu:
      return blockwise<kLanes, map_vector<vector_gelu>, float, float>;
    case PointwiseKind::kSoftplus:
      return blockwise<kLanes, map_vector<vector_softplus>, float, float>;
    default:
      return nullptr;
  }
}

template <auto kOp>
using OperandOf = float;

template <auto... kOps>
HWY_INLINE float chained(float value, OperandOf<kOps>... operands) {
  ((value = kOps(value, operands)), ...);
  return value;
}

// The kernel for kOps and then `kinds`.
template <auto... kOps>
ElementKernel chain_after(std::span<const PointwiseKind> kinds) {
  if constexpr (sizeof...(kOps) < kLongestChain) {
    if (!kinds.empty()) {
      const auto rest = kinds.subspan(1);
      if (kinds[0] == PointwiseKind::kAdd) return chain_after<kOps..., &scalar::add<float>>(rest);
      if (kinds[0] == PointwiseKind::kSub) return chain_after<kOps..., &scalar::sub<float>>(rest);
      return chain_after<kOps..., &scalar::mul<float>>(rest);
    }
  }
  if constexpr (sizeof...(kOps) > 1) {
    return scalar_kernel<&chained<kOps...>, float, float, OperandOf<kOps>...>();
  }
  return nullptr;
}

HWY_INLINE void select_less(float* result, const float* a, const float* b, const float* c,
                            const float* d) {
  store(hn::IfThenElse(load(a) < load(b), load(c), load(d)), result);
}

// The domains and signatures of the pointwise table. Booleans are stored as bytes.
template <class T>
struct Domains {
  static constexpr bool kAny = true;
  static constexpr bool kNumber = true;
  static constexpr bool kReal = std::is_floating_point_v<T>;
  static constexpr bool kInteger = !kReal;
  static constexpr bool kBits = !kReal;
  static constexpr bool kBool = std::is_same_v<T, Bool>;
};
#define FUSELINE_TYPES_Same1 T, T
#define FUSELINE_TYPES_Same2 T, T, T
#define FUSELINE_TYPES_Compare2 Bool, T, T
#define FUSELINE_TYPES_Select3 T, Bool, T, T

template <class T>
ElementKernel table_kernel(PointwiseKind kind) {
#define FUSELINE_KERNEL_CASE(kind, function, count, domain, signature, ...)            \
  case PointwiseKind::k##kind:                                                         \
    if constexpr (Domains<T>::k##domain) {                                             \
      return scalar_kernel<&scalar::function<T>, FUSELINE_TYPES_##signature##count>(); \
    }                                                                                  \
    break;
  switch (kind) { FUSELINE_POINTWISE_TABLE(FUSELINE_KERNEL_CASE) }
#undef FUSELINE_KERNEL_CASE
  return nullptr;
}

// Calls `pick` with a value of the type that stores `type`.
template <class Pick>
ElementKernel with_storage(ElementType type, Pick pick) {
  switch (type) {
    case ElementType::kBool:
    case ElementType::kUInt8:
      return pick(std::uint8_t());
    case ElementType::kUInt16:
      return pick(std::uint16_t());
    case ElementType::kUInt32:
      return pick(std::uint32_t());
    case ElementType::kUInt64:
      return pick(std::uint64_t());
    case ElementType::kInt8:
      return pick(std::int8_t());
    case ElementType::kInt16:
      return pick(std::int16_t());
    case ElementType::kInt32:
      return pick(std::int32_t());
    case ElementType::kInt64:
      return pick(std::int64_t());
    case ElementType::kFloat32:
      return pick(float());
    case ElementType::kFloat64:
      return pick(double());
    default:
      return nullptr;
  }
}

template <class To, class From>
HWY_INLINE To converted(From value) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                !std::is_same_v<To, bool>) {
    using Limits = std::numeric_limits<To>;
    if constexpr (sizeof(To) < sizeof(std::int32_t)) {  // Narrow only once, at the end.
      value = std::isnan(value) ? 0 : value;
      value = value < Limits::max() ? value : Limits::max();
      return static_cast<To>(
          static_cast<std::int32_t>(value > Limits::min() ? value : Limits::min()));
    }
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    return std::isnan(value) ? 0 : static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

HWY_INLINE float widened_bfloat16(std::uint16_t bits) {
  return __builtin_bit_cast(float, static_cast<std::uint32_t>(bits) << 16);
}

// Highway's own conversion truncates.
HWY_INLINE std::uint16_t rounded_bfloat16(float value) {
  const auto bits = __builtin_bit_cast(std::uint32_t, value);
  return value == value ? (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 : 0x7FC0;
}

// Where there is no instruction for float16, Highway's stand-in neither rounds nor overflows.
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128 || (HWY_ARCH_X86 && HWY_TARGET > HWY_AVX2)
ElementKernel float16_kernel(bool widens) {
  return widens ? scalar_kernel<float16_to_float, float, std::uint16_t>()
                : scalar_kernel<float_to_float16, std::uint16_t, float>();
}
#else
constexpr hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> kHalves;

HWY_INLINE void widen_float16(float* result, const hwy::float16_t* operand) {
  store(hn::PromoteTo(kFloats, hn::LoadU(kHalves, operand)), result);
}

HWY_INLINE void round_float16(hwy::float16_t* result, const float* operand) {
  hn::StoreU(hn::DemoteTo(kHalves, load(operand)), kHalves, result);
}

ElementKernel float16_kernel(bool widens) {
  return widens ? blockwise<kLanes, widen_float16, float, hwy::float16_t>
                : blockwise<kLanes, round_float16, hwy::float16_t, float>;
}
#endif

}  // namespace

ElementKernel find_pointwise(PointwiseKind kind, ElementType type) {
  const ElementKernel kernel =
      type == ElementType::kFloat32 ? transcendental_kernel(kind) : nullptr;
  if (kernel != nullptr) return kernel;
  return with_storage(type, [&]<class T>(T) { return table_kernel<T>(kind); });
}

ElementKernel find_chain(std::span<const PointwiseKind> kinds) { return chain_after<>(kinds); }

ElementKernel find_select_less() {
  return blockwise<kLanes, select_less, float, float, float, float, float>;
}

ElementKernel find_cast(ElementType from, ElementType to) {
  using enum ElementType;
  if (from == kFloat16 || to == kFloat16) return float16_kernel(from == kFloat16);
  if (from == kBFloat16) return scalar_kernel<widened_bfloat16, float, std::uint16_t>();
  if (to == kBFloat16) return scalar_kernel<rounded_bfloat16, std::uint16_t, float>();
  return with_storage(from, [&]<class From>(From) {
    if (to == kBool) return scalar_kernel<converted<bool, From>, Bool, From>();
    return with_storage(
        to, []<class To>(To) { return scalar_kernel<converted<To, From>, To, From>(); });
  });
}

}  // namespace fuseline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fuseline::cpu {

HWY_EXPORT(find_pointwise);
HWY_EXPORT(find_chain);
HWY_EXPORT(find_select_less);
HWY_EXPORT(find_cast);

ElementKernel pointwise_kernel(PointwiseKind kind, ElementType type) {
  return HWY_DYNAMIC_DISPATCH(find_pointwise)(kind, type);
}

ElementKernel chain_kernel(std::span<const PointwiseKind> kinds) {
  return HWY_DYNAMIC_DISPATCH(find_chain)(kinds);
}

ElementKernel select_less_kernel() { return HWY_DYNAMIC_DISPATCH(find_select_less)(); }

ElementKernel cast_kernel(ElementType from, ElementType to) {
  return HWY_DYNAMIC_DISPATCH(find_cast)(from, to);
}

}  // namespace fuseline::cpu
#endif
