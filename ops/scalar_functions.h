// Every pointwise function, defined once. The reference evaluates these templates, and generated
// kernels compile the same text, so this header includes nothing; on the host, <cmath> comes first.
#pragma once

#ifdef __CUDACC__
#define FUSELINE_SCALAR __device__ __forceinline__
#define FUSELINE_BULKY __device__ __noinline__
#else
#define FUSELINE_SCALAR inline
#define FUSELINE_BULKY inline
#endif

// X(Kind, function, operand count, domain, signature, expression of a, b and c of type T).
// The domain is the operands' element types. Integers wrap. For a divisor of zero, see division.h.
// clang-format off
#define FUSELINE_POINTWISE_TABLE(X)                                                               \
  X(Add,         add,          2, Number,  Same,    wrapping(a) + wrapping(b))                    \
  X(Sub,         sub,          2, Number,  Same,    wrapping(a) - wrapping(b))                    \
  X(Mul,         mul,          2, Number,  Same,    wrapping(a) * wrapping(b))                    \
  X(Div,         div,          2, Number,  Same,    quotient(a, b))                               \
  X(Rem,         rem,          2, Number,  Same,    truncated_remainder(a, b))                    \
  X(Mod,         mod,          2, Number,  Same,    floored_remainder(a, b))                      \
  X(Pow,         power,        2, Number,  Same,    raised(a, b))                                 \
  X(Min,         minimum,      2, Any,     Same,    a < b || a != a ? a : b)                      \
  X(Max,         maximum,      2, Any,     Same,    a > b || a != a ? a : b)                      \
  X(Neg,         negate,       1, Number,  Same,    -wrapping(a))                                 \
  X(Abs,         absolute,     1, Number,  Same,    a > T(0) ? a : T(wrapping(T(0)) - wrapping(a))) \
  X(Sign,        sign,         1, Number,  Same,    a != a ? a : T((a > T(0)) - (T(0) > a)))      \
  X(Relu,        relu,         1, Number,  Same,    T(0) > a ? T(0) : a)                          \
  X(Floor,       round_down,   1, Real,    Same,    floor(a))                                     \
  X(Ceil,        round_up,     1, Real,    Same,    ceil(a))                                      \
  X(Round,       round_even,   1, Real,    Same,    rint(a))                                      \
  X(Sqrt,        square_root,  1, Real,    Same,    sqrt(a))                                      \
  X(Exp,         exponential,  1, Real,    Same,    exp(a))                                       \
  X(Log,         logarithm,    1, Real,    Same,    log(a))                                       \
  X(Erf,         error_fn,     1, Real,    Same,    erf(a))                                       \
  X(Sin,         sine,         1, Real,    Same,    called_sin(a))                                \
  X(Cos,         cosine,       1, Real,    Same,    called_cos(a))                                \
  X(Tan,         tangent,      1, Real,    Same,    called_tan(a))                                \
  X(Asin,        arc_sine,     1, Real,    Same,    asin(a))                                      \
  X(Acos,        arc_cosine,   1, Real,    Same,    acos(a))                                      \
  X(Atan,        arc_tangent,  1, Real,    Same,    atan(a))                                      \
  X(Sinh,        hyp_sine,     1, Real,    Same,    sinh(a))                                      \
  X(Cosh,        hyp_cosine,   1, Real,    Same,    cosh(a))                                      \
  X(Tanh,        hyp_tangent,  1, Real,    Same,    tanh(a))                                      \
  X(Asinh,       area_sine,    1, Real,    Same,    asinh(a))                                     \
  X(Acosh,       area_cosine,  1, Real,    Same,    acosh(a))                                     \
  X(Atanh,       area_tangent, 1, Real,    Same,    atanh(a))                                     \
  X(Sigmoid,     sigmoid,      1, Real,    Same,    T(1) / (T(1) + exp(-a)))                      \
  X(Silu,        silu,         1, Real,    Same,    a / (T(1) + exp(-a)))                         \
  X(Gelu,        gelu,         1, Real,    Same,    T(0.5) * a * (T(1) + erf(a * T(0.7071067811865476)))) \
  X(Softplus,    softplus,     1, Real,    Same,    (a > T(0) ? a : T(0)) + log1p(exp(-fabs(a)))) \
  X(Equal,       equal,        2, Any,     Compare, a == b)                                       \
  X(Less,        less,         2, Any,     Compare, a < b)                                        \
  X(LessOrEqual, less_equal,   2, Any,     Compare, a <= b)                                       \
  X(Not,         logical_not,  1, Bool,    Same,    !a)                                           \
  X(And,         bitwise_and,  2, Bits,    Same,    a & b)                                        \
  X(Or,          bitwise_or,   2, Bits,    Same,    a | b)                                        \
  X(Xor,         bitwise_xor,  2, Bits,    Same,    a ^ b)                                        \
  X(Complement,  complement,   1, Integer, Same,    ~a)                                           \
  X(ShiftLeft,   shift_left,   2, Integer, Same,    shifts_out(b) ? 0 : wrapping(a) << b)         \
  X(ShiftRight,  shift_right,  2, Integer, Same,    shifts_out(b) ? T(0) - T(T(0) > a) : a >> b)  \
  X(Select,      select,       3, Any,     Select,  a ? b : c)
// clang-format on

namespace fuseline::scalar {

template <class T>
constexpr bool kIsReal = static_cast<T>(0.5) != static_cast<T>(0) && sizeof(T) > 1;

// `value` in a type whose arithmetic cannot overflow: a real, or an unsigned integer.
template <class T>
FUSELINE_SCALAR auto wrapping(T value) {
  if constexpr (kIsReal<T>) {
    return value;
  } else if constexpr (sizeof(T) == 8) {
    return static_cast<decltype(0ULL)>(value);
  } else {
    return static_cast<unsigned>(value);
  }
}

template <class T>
FUSELINE_SCALAR bool is_minus_one(T value) {
  constexpr bool kIsSigned = T(-1) < T(0);
  return kIsSigned && value == T(-1);
}

template <class T>
FUSELINE_SCALAR bool shifts_out(T distance) {
  return wrapping(distance) >= 8 * sizeof(T);
}

template <class T>
FUSELINE_SCALAR T quotient(T a, T b) {
  if constexpr (!kIsReal<T>) {
    if (b == 0) return 0;
    if (is_minus_one(b)) return T(-wrapping(a));
  }
  return a / b;
}

// Has the sign of `a`.
template <class T>
FUSELINE_SCALAR T truncated_remainder(T a, T b) {
  if constexpr (kIsReal<T>) {
    return fmod(a, b);
  } else {
    return b == 0 || is_minus_one(b) ? 0 : a % b;
  }
}

// Has the sign of `b`.
template <class T>
FUSELINE_SCALAR T floored_remainder(T a, T b) {
  const T rest = truncated_remainder(a, b);
  return rest != 0 && (T(0) > rest) != (T(0) > b) ? rest + b : rest;
}

template <class T>
FUSELINE_SCALAR T raised(T base, T exponent) {
  if constexpr (kIsReal<T>) {
    return pow(base, exponent);
  } else {
    if (T(0) > exponent && base != 1 && !is_minus_one(base)) return 0;
    auto product = wrapping(T(1));
    auto square = wrapping(base);
    for (auto bits = wrapping(exponent); bits != 0; bits >>= 1, square *= square) {
      if ((bits & 1) != 0) product *= square;
    }
    return T(product);
  }
}

// Each has a long path for large angles. Inlined all over an unrolled kernel, they would take many
// seconds to compile.
template <class T>
FUSELINE_BULKY T called_sin(T a) {
  return sin(a);
}
template <class T>
FUSELINE_BULKY T called_cos(T a) {
  return cos(a);
}
template <class T>
FUSELINE_BULKY T called_tan(T a) {
  return tan(a);
}

#define FUSELINE_SCALAR_Same1(function) T function(T a)
#define FUSELINE_SCALAR_Same2(function) T function(T a, T b)
#define FUSELINE_SCALAR_Compare2(function) bool function(T a, T b)
#define FUSELINE_SCALAR_Select3(function) T function(bool a, T b, T c)
#define FUSELINE_DEFINE_SCALAR(kind, function, operands, domain, signature, ...) \
  template <class T>                                                             \
  FUSELINE_SCALAR FUSELINE_SCALAR_##signature##operands(function) {              \
    return __VA_ARGS__;                                                          \
  }
FUSELINE_POINTWISE_TABLE(FUSELINE_DEFINE_SCALAR)
#undef FUSELINE_DEFINE_SCALAR

}  // namespace fuseline::scalar
