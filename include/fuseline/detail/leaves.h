// Takes records apart into their integers and booleans. Not part of the public surface.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

namespace fuseline::records {

template <std::integral T>
class Traced;

namespace detail {

template <class T>
constexpr bool kIsTraced = false;
template <class T>
constexpr bool kIsTraced<Traced<T>> = true;

template <class T>
concept Leaf = std::integral<T> || kIsTraced<T>;

template <class T>
constexpr bool kIsArray = false;
template <class T, std::size_t kSize>
constexpr bool kIsArray<std::array<T, kSize>> = true;

struct AnyMember {
  template <class T>
  operator T() const;  // NOLINT(google-explicit-constructor)
};

template <class T, class... Members>
constexpr std::size_t member_count() {
  if constexpr (requires { T{Members{}..., AnyMember{}}; }) {
    return member_count<T, Members..., AnyMember>();
  } else {
    return sizeof...(Members);
  }
}

// A tuple of references to the members of a tuple or of a plain struct.
template <class T>
auto tie_members(T& value) {
  using Plain = std::remove_const_t<T>;
  if constexpr (requires { std::tuple_size<Plain>::value; }) {
    return std::apply([](auto&... members) { return std::tie(members...); }, value);
  } else {
    static_assert(std::is_aggregate_v<Plain>,
                  "a record holds bool, integers, std::array, std::tuple and plain structs");
    constexpr std::size_t kCount = member_count<Plain>();
    static_assert(kCount >= 1 && kCount <= 12, "a struct in a record has 1 to 12 members");
#define FUSELINE_TIE(count, ...)     \
  if constexpr (kCount == (count)) { \
    auto& [__VA_ARGS__] = value;     \
    return std::tie(__VA_ARGS__);    \
  }
    FUSELINE_TIE(1, a)
    FUSELINE_TIE(2, a, b)
    FUSELINE_TIE(3, a, b, c)
    FUSELINE_TIE(4, a, b, c, d)
    FUSELINE_TIE(5, a, b, c, d, e)
    FUSELINE_TIE(6, a, b, c, d, e, f)
    FUSELINE_TIE(7, a, b, c, d, e, f, g)
    FUSELINE_TIE(8, a, b, c, d, e, f, g, h)
    FUSELINE_TIE(9, a, b, c, d, e, f, g, h, i)
    FUSELINE_TIE(10, a, b, c, d, e, f, g, h, i, j)
    FUSELINE_TIE(11, a, b, c, d, e, f, g, h, i, j, k)
    FUSELINE_TIE(12, a, b, c, d, e, f, g, h, i, j, k, l)
#undef FUSELINE_TIE
  }
}

// Calls `visit(leaf, name)` in order. Members are named by position, as in "store.1[3]"; an empty
// name stays empty.
template <class T, class Visit>
void for_each_leaf(T& value, const Visit& visit, const std::string& name = {}) {
  std::size_t position = 0;
  const auto next_name = [&](const char* before, const char* after) {
    return name.empty() ? name : name + before + std::to_string(position++) + after;
  };
  if constexpr (Leaf<std::remove_const_t<T>>) {
    visit(value, name);
  } else if constexpr (kIsArray<std::remove_const_t<T>>) {
    for (auto& element : value) for_each_leaf(element, visit, next_name("[", "]"));
  } else {
    std::apply([&](auto&... members) { (for_each_leaf(members, visit, next_name(".", "")), ...); },
               tie_members(value));
  }
}

template <class T>
struct Lifted;

// `T` with traced leaves. A struct that is not a template over its members' types becomes a tuple.
template <class T>
using Lift = typename Lifted<T>::Type;

template <class... Members>
auto lift_members(std::tuple<Members&...>) -> std::tuple<Lift<std::remove_const_t<Members>>...>;

template <class T>
struct Lifted {
  using Type = decltype(lift_members(tie_members(std::declval<T&>())));
};
template <std::integral T>
struct Lifted<T> {
  using Type = Traced<T>;
};
template <class T, std::size_t kSize>
struct Lifted<std::array<T, kSize>> {
  using Type = std::array<Lift<T>, kSize>;
};
template <template <class...> class Template, class... Parts>
  requires(!kIsTraced<Template<Parts...>>)
struct Lifted<Template<Parts...>> {
  using Type = Template<Lift<Parts>...>;
};
template <class T>
struct Lifted<Traced<T>> {
  using Type = Traced<T>;
};

// Whether `T` is or holds a traced value.
template <class T>
constexpr bool holds_traced() {
  if constexpr (Leaf<T>) {
    return kIsTraced<T>;
  } else if constexpr (kIsArray<T>) {
    return holds_traced<typename T::value_type>();
  } else {
    return []<class... Members>(std::tuple<Members&...>*) {
      return (holds_traced<std::remove_const_t<Members>>() || ...);
    }(static_cast<decltype(tie_members(std::declval<T&>()))*>(nullptr));
  }
}

}  // namespace detail
}  // namespace fuseline::records
