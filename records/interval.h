// Range analysis for the integers of record functions.
#pragma once

#include <string>

#include "fuseline/detail/record_core.h"

namespace fuseline::records::detail {

// Holds every value of every integer type, and their sums.
using Wide = __int128_t;

Wide value_of(Integer integer);
// The low bits of `value`, read as `type`.
Wide wrapped(Wide value, ElementType type);
std::string to_text(Wide value);

struct Interval {
  Wide low;
  Wide high;  // Inclusive.

  static Interval of(ElementType type);

  [[nodiscard]] bool is_point() const { return low == high; }
  [[nodiscard]] bool contains(const Interval& other) const {
    return low <= other.low && other.high <= high;
  }
  [[nodiscard]] bool fits(ElementType type) const { return of(type).contains(*this); }
  [[nodiscard]] std::string to_string() const;
  bool operator==(const Interval&) const = default;
};

Interval hull(const Interval& a, const Interval& b);

// Holds every result of a binary operation on whole numbers, and is a point if the operands are.
// A divisor's interval excludes zero, and a shift's count lies between 0 and 63.
Interval result_interval(Operation operation, const Interval& a, const Interval& b);

}  // namespace fuseline::records::detail
