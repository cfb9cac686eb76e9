// What a record function is written with. Everything here takes ordinary and traced values alike.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

#include "fuseline/detail/leaves.h"
#include "fuseline/detail/record_core.h"

namespace fuseline::records {

namespace detail {
struct TermAccess;
}  // namespace detail

/// Stands for a `T` while `compile` calls a function, and means nothing after that call. Its
/// operators have the types and values that C++ gives, promotions included.
template <std::integral T>
class Traced {
 public:
  Traced() = default;

  /// `compile` refuses a conversion that may change the value, unless it is to bool; see `wrap`.
  template <detail::Leaf From>
  Traced(const From& value);  // NOLINT(google-explicit-constructor)

  explicit operator bool() const {
    static_assert(sizeof(T) == 0,
                  "a traced value cannot decide an `if`, a loop or `?:`; use "
                  "fuseline::records::select(condition, if_true, if_false)");
    return false;
  }

 private:
  friend struct detail::TermAccess;
  detail::Term term_ = 0;
};

namespace detail {

struct TermAccess {
  template <class T>
  static auto& of(T& traced) {
    return traced.term_;
  }
};

template <class T>
T plain_type(Traced<T>);
template <std::integral T>
T plain_type(T);
template <class T>
using Plain = decltype(plain_type(std::declval<T>()));

template <class A, class B>
concept TracedPair = Leaf<A> && Leaf<B> && (kIsTraced<A> || kIsTraced<B>);

template <std::integral T>
Integer integer_of(T value) {
  using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
  return {element_type_of<T>(), static_cast<std::uint64_t>(Wide{value})};
}

template <Leaf T>
Term term_of(const T& value) {
  if constexpr (kIsTraced<T>) {
    return TermAccess::of(value);
  } else {
    return constant(integer_of(value));
  }
}

template <class T>
std::vector<Term> terms_of(const T& value) {
  std::vector<Term> terms;
  for_each_leaf(value, [&](const auto& leaf, const auto&) { terms.push_back(term_of(leaf)); });
  return terms;
}

// The traced `T` whose leaves are what `next` returns.
template <class T, class Next>
T from_terms(Next next) {
  T value{};
  for_each_leaf(value, [&]<class Part>(Part& leaf, const auto&) {
    static_assert(kIsTraced<Part>, "each member of a struct template needs a parameter's type");
    TermAccess::of(leaf) = convert(next(), element_type_of<Plain<Part>>(), Overflow::kRefuse);
  });
  return value;
}

template <class T>
Traced<T> traced(Term term) {
  Traced<T> value;
  TermAccess::of(value) = term;
  return value;
}

// `operation` in type `T`, giving a `Result`.
template <class T, class Result = T, class A, class B>
Traced<Result> operate(Operation operation, const A& a, const B& b,
                       Overflow overflow = Overflow::kRefuse) {
  constexpr ElementType kType = element_type_of<T>();
  const bool shifts = operation == Operation::kShiftLeft || operation == Operation::kShiftRight;
  const Term left = convert(term_of(a), kType, overflow);
  const Term right = shifts ? term_of(b) : convert(term_of(b), kType, overflow);
  return traced<Result>(apply(operation, kType, left, right, overflow));
}

template <class A, class B>
using Promoted = decltype(Plain<A>() + Plain<B>());

template <class A, class B>
auto extremum(Operation operation, const A& a, const B& b) {
  using Common = std::common_type_t<Plain<A>, Plain<B>>;
  if constexpr (TracedPair<A, B>) {
    return operate<Common>(operation, a, b);
  } else {
    return Common(operation == Operation::kMin ? std::min<Common>(a, b) : std::max<Common>(a, b));
  }
}

template <class A, class B, class Function>
auto wrapping(Operation operation, const A& a, const B& b, Function function) {
  static_assert(!std::same_as<Plain<A>, bool>, "bool does not wrap");
  if constexpr (TracedPair<A, B>) {
    return operate<Plain<A>>(operation, a, b, Overflow::kWrap);
  } else {
    return static_cast<A>(function(integer_of(a).bits, integer_of(b).bits));
  }
}

}  // namespace detail

template <std::integral T>
template <detail::Leaf From>
Traced<T>::Traced(const From& value)
    : term_(detail::convert(detail::term_of(value), element_type_of<T>(),
                            detail::Overflow::kRefuse)) {}

/// `T` if all of `Others` are ordinary, and otherwise its traced form: the type for a variable.
template <class T, class... Others>
using Like = std::conditional_t<(detail::holds_traced<std::remove_cvref_t<Others>>() || ...),
                                detail::Lift<T>, T>;

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are operators.
#define FUSELINE_ARITHMETIC(symbol, operation)                                                    \
  template <class A, class B>                                                                     \
    requires detail::TracedPair<A, B>                                                             \
  auto operator symbol(const A& a, const B& b) {                                                  \
    using T = decltype(std::declval<detail::Plain<A>>() symbol std::declval<detail::Plain<B>>()); \
    return detail::operate<T>(detail::Operation::operation, a, b);                                \
  }                                                                                               \
  template <class T, detail::Leaf B>                                                              \
  Traced<T>& operator symbol## = (Traced<T> & a, const B& b) {                                    \
    return a = a symbol b;                                                                        \
  }
#define FUSELINE_BOOLEAN(symbol, ...)                    \
  template <class A, class B>                            \
    requires detail::TracedPair<A, B>                    \
  Traced<bool> operator symbol(const A& a, const B& b) { \
    using enum detail::Operation;                        \
    return __VA_ARGS__;                                  \
  }
// NOLINTEND(bugprone-macro-parentheses)

FUSELINE_ARITHMETIC(+, kAdd)
FUSELINE_ARITHMETIC(-, kSub)
FUSELINE_ARITHMETIC(*, kMul)
FUSELINE_ARITHMETIC(/, kDiv)
FUSELINE_ARITHMETIC(%, kRem)
FUSELINE_ARITHMETIC(<<, kShiftLeft)
FUSELINE_ARITHMETIC(>>, kShiftRight)
FUSELINE_ARITHMETIC(&, kAnd)
FUSELINE_ARITHMETIC(|, kOr)
FUSELINE_ARITHMETIC(^, kXor)

template <class T>
Traced<bool> operator!(const Traced<T>& a) {
  return Traced<bool>(a) ^ true;
}

FUSELINE_BOOLEAN(==, detail::operate<detail::Promoted<A, B>, bool>(kEqual, a, b))
FUSELINE_BOOLEAN(<, detail::operate<detail::Promoted<A, B>, bool>(kLess, a, b))
FUSELINE_BOOLEAN(<=, detail::operate<detail::Promoted<A, B>, bool>(kLessOrEqual, a, b))
FUSELINE_BOOLEAN(!=, !operator==(a, b))
FUSELINE_BOOLEAN(>, b < a)
FUSELINE_BOOLEAN(>=, b <= a)
FUSELINE_BOOLEAN(&&, detail::operate<bool>(kAnd, a, b))
FUSELINE_BOOLEAN(||, detail::operate<bool>(kOr, a, b))

#undef FUSELINE_ARITHMETIC
#undef FUSELINE_BOOLEAN

template <class T>
auto operator+(const Traced<T>& a) {
  return a + 0;
}
template <class T>
auto operator-(const Traced<T>& a) {
  return 0 - a;
}
template <class T>
auto operator~(const Traced<T>& a) {
  return ~decltype(+T())() - a;
}
template <class T>
Traced<T>& operator++(Traced<T>& a) {
  return a += 1;
}
template <class T>
Traced<T>& operator--(Traced<T>& a) {
  return a -= 1;
}
template <class T>
Traced<T> operator++(Traced<T>& a, int) {
  return std::exchange(a, a + 1);
}
template <class T>
Traced<T> operator--(Traced<T>& a, int) {
  return std::exchange(a, a - 1);
}

/// The same value as a `T`. `compile` refuses it if the value may not fit.
template <std::integral T, detail::Leaf From>
Like<T, From> as(const From& value) {
  return static_cast<Like<T, From>>(value);
}

/// The low bits of `value` as a `T`, as `static_cast` gives.
template <std::integral T, detail::Leaf From>
Like<T, From> wrap(const From& value) {
  if constexpr (detail::kIsTraced<From>) {
    return detail::traced<T>(
        detail::convert(detail::term_of(value), element_type_of<T>(), detail::Overflow::kWrap));
  } else {
    return static_cast<T>(value);
  }
}

/// These four give the low bits of the result, in the type of `a`.
template <detail::Leaf A, detail::Leaf B>
auto wrapping_add(const A& a, const B& b) {
  return detail::wrapping(detail::Operation::kAdd, a, b, [](auto x, auto y) { return x + y; });
}
template <detail::Leaf A, detail::Leaf B>
auto wrapping_sub(const A& a, const B& b) {
  return detail::wrapping(detail::Operation::kSub, a, b, [](auto x, auto y) { return x - y; });
}
template <detail::Leaf A, detail::Leaf B>
auto wrapping_mul(const A& a, const B& b) {
  return detail::wrapping(detail::Operation::kMul, a, b, [](auto x, auto y) { return x * y; });
}
/// `count` must still be less than the bits of `a`.
template <detail::Leaf A, detail::Leaf B>
auto wrapping_shift_left(const A& a, const B& count) {
  return detail::wrapping(detail::Operation::kShiftLeft, a, count,
                          [](auto x, auto y) { return x << y; });
}

/// These two give the common type of `a` and `b`.
template <detail::Leaf A, detail::Leaf B>
auto min(const A& a, const B& b) {
  return detail::extremum(detail::Operation::kMin, a, b);
}
template <detail::Leaf A, detail::Leaf B>
auto max(const A& a, const B& b) {
  return detail::extremum(detail::Operation::kMax, a, b);
}

/// `condition ? if_true : if_false`, with both computed. They are integers of any types, or arrays,
/// tuples or structs of one type.
template <detail::Leaf Condition, class A, class B>
auto select(const Condition& condition, const A& if_true, const B& if_false) {
  const auto pick = [&]<class T>(std::type_identity<T>) -> Like<T, Condition, A, B> {
    if constexpr (!detail::holds_traced<Like<T, Condition, A, B>>()) {
      return condition ? static_cast<T>(if_true) : static_cast<T>(if_false);
    } else {
      const detail::Term test = detail::term_of(Traced<bool>(condition));
      const std::vector<detail::Term> a = detail::terms_of(if_true);
      const std::vector<detail::Term> b = detail::terms_of(if_false);
      return detail::from_terms<detail::Lift<T>>([&, i = 0]() mutable {
        ++i;
        return detail::choose(test, a[i - 1], b[i - 1]);
      });
    }
  };
  if constexpr (detail::Leaf<A>) {
    return pick(std::type_identity<std::common_type_t<detail::Plain<A>, detail::Plain<B>>>());
  } else {
    static_assert(std::same_as<detail::Lift<A>, detail::Lift<B>>, "select needs one type");
    return pick(std::type_identity<A>());
  }
}

/// `array[index]`. The array may be an ordinary table. `compile` refuses an index that may be out
/// of bounds.
template <class T, std::size_t kSize, detail::Leaf Index>
Like<T, T, Index> at(const std::array<T, kSize>& array, const Index& index) {
  static_assert(kSize > 0, "an empty array has no element to read");
  if constexpr (detail::kIsTraced<Index>) {
    detail::require_index(detail::term_of(index), kSize);
    auto element = select(Traced<bool>(true), array.back(), array.back());
    for (std::size_t i = 0; i + 1 < kSize; ++i) element = select(index == i, array[i], element);
    return element;
  } else {
    if constexpr (detail::holds_traced<T>()) {
      detail::require_index(detail::term_of(index), kSize);
      if (static_cast<std::size_t>(index) >= kSize) return {};
    }
    return array[index];
  }
}

/// `array[index] = value`, under the same rule.
template <class T, std::size_t kSize, detail::Leaf Index>
void set_at(std::array<T, kSize>& array, const Index& index, const std::type_identity_t<T>& value) {
  if constexpr (detail::holds_traced<T>()) {
    detail::require_index(detail::term_of(index), kSize);
    const T written = value;  // It may be an element.
    const auto position = wrap<std::size_t>(index);
    for (std::size_t i = 0; i < kSize; ++i) array[i] = select(position == i, written, array[i]);
  } else {
    static_assert(!detail::kIsTraced<Index>, "a traced index needs a traced array; see Like");
    array[index] = value;
  }
}

}  // namespace fuseline::records
