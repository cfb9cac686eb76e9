#include "records/interval.h"

#include <algorithm>

#include "graph/element_type.h"
#include "graph/error.h"

namespace fuseline::records::detail {
namespace {

// Far outside every type, so that such a product is still refused.
Wide saturating_product(Wide a, Wide b) {
  constexpr Wide kHuge = Wide{1} << 126;
  Wide product = 0;
  if (!__builtin_mul_overflow(a, b, &product)) return product;
  return (a < 0) == (b < 0) ? kHuge : -kHuge;
}

// For a function that is monotonic in each operand while the other is fixed.
template <class Function>
Interval over_corners(const Interval& a, const Interval& b, Function function) {
  const auto [low, high] = std::minmax({function(a.low, b.low), function(a.low, b.high),
                                        function(a.high, b.low), function(a.high, b.high)});
  return {low, high};
}

Interval remainder_interval(const Interval& a, const Interval& b) {
  if (a.is_point() && b.is_point()) return {a.low % b.low, a.low % b.low};
  const Wide largest = std::max(b.high, -b.low) - 1;
  return {std::clamp<Wide>(a.low, -largest, 0), std::clamp<Wide>(a.high, 0, largest)};
}

Interval bitwise_interval(Operation operation, const Interval& a, const Interval& b) {
  using enum Operation;
  if (a.is_point() && b.is_point()) {
    const Wide both = a.low & b.low;
    const Wide either = a.low | b.low;
    const Wide value = operation == kAnd ? both : either - (operation == kXor ? both : 0);
    return {value, value};
  }
  // The operands, and so the result, lie between -mask - 1 and mask.
  Wide mask = 0;
  while (!Interval{-mask - 1, mask}.contains(hull(a, b))) mask = 2 * mask + 1;
  if (operation == kAnd && (a.low >= 0 || b.low >= 0)) {
    return {0, std::min(a.low >= 0 ? a.high : mask, b.low >= 0 ? b.high : mask)};
  }
  if (a.low < 0 || b.low < 0) return {-mask - 1, mask};
  return {operation == kOr ? std::max(a.low, b.low) : 0, std::min(mask, a.high + b.high)};
}

Interval truth_interval(bool always, bool sometimes) { return {always ? 1 : 0, sometimes ? 1 : 0}; }

}  // namespace

Wide value_of(Integer integer) { return wrapped(integer.bits, integer.type); }

Wide wrapped(Wide value, ElementType type) {
  const Interval range = Interval::of(type);
  const Wide bits = value & (range.high - range.low);
  return bits > range.high ? bits + 2 * range.low : bits;
}

std::string to_text(Wide value) {
  if (value < 0) return "-" + (value < -9 ? to_text(-(value / 10)) : "") + to_text(-(value % 10));
  return (value > 9 ? to_text(value / 10) : "") + static_cast<char>('0' + value % 10);
}

Interval Interval::of(ElementType type) {
  const Wide count = type == ElementType::kBool ? 2 : Wide{1} << (8 * size_of(type));
  return is_signed_integer(type) ? Interval{-count / 2, count / 2 - 1} : Interval{0, count - 1};
}

std::string Interval::to_string() const {
  return absl::StrCat("[", to_text(low), ", ", to_text(high), "]");
}

Interval hull(const Interval& a, const Interval& b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}

Interval result_interval(Operation operation, const Interval& a, const Interval& b) {
  using enum Operation;
  switch (operation) {
    case kAdd:
      return {a.low + b.low, a.high + b.high};
    case kSub:
      return {a.low - b.high, a.high - b.low};
    case kMul:
      return over_corners(a, b, saturating_product);
    case kDiv:
      return over_corners(a, b, [](Wide x, Wide y) { return x / y; });
    case kRem:
      return remainder_interval(a, b);
    case kShiftLeft:
      return over_corners(a, b, [](Wide x, Wide y) { return x * (Wide{1} << y); });
    case kShiftRight:
      return over_corners(a, b, [](Wide x, Wide y) { return x >> y; });
    case kAnd:
    case kOr:
    case kXor:
      return bitwise_interval(operation, a, b);
    case kMin:
      return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case kMax:
      return {std::max(a.low, b.low), std::max(a.high, b.high)};
    case kEqual:
      return truth_interval(a.is_point() && a == b, a.low <= b.high && b.low <= a.high);
    case kLess:
      return truth_interval(a.high < b.low, a.low < b.high);
    case kLessOrEqual:
      return truth_interval(a.high <= b.low, a.low <= b.high);
    default:
      internal_error("not a binary operation");
  }
}

}  // namespace fuseline::records::detail
