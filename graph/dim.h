#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "graph/error.h"

namespace fuseline {

// The value of each size symbol in one call.
using Sizes = std::map<std::string, std::int64_t>;

// A size or an index: a polynomial in symbols, which are never negative, and in the quotients,
// minima and maxima that do not simplify. It is kept in one canonical form, so `==` proves
// equality; `!=` means only that it is not proven. Arithmetic that overflows 64 bits throws.
class Dim {
 public:
  Dim(std::int64_t value = 0) : constant_(value) {}  // NOLINT(google-explicit-constructor)
  static Dim symbol(std::string name);

  [[nodiscard]] bool is_constant() const { return terms_ == nullptr; }
  // Throws UnknownSize unless the size is constant.
  [[nodiscard]] std::int64_t constant() const;
  // The symbol's name, if the size is exactly one symbol.
  [[nodiscard]] std::optional<std::string> as_symbol() const;
  [[nodiscard]] std::set<std::string> symbols() const;

  // These hold only where they can be proven for all values of the symbols.
  [[nodiscard]] bool is_nonnegative() const;
  [[nodiscard]] bool is_multiple_of(std::int64_t factor) const;

  // Throws UnknownSize for a symbol that `sizes` lacks.
  [[nodiscard]] std::int64_t evaluate(const Sizes& sizes) const;
  [[nodiscard]] std::string to_string() const;

  // The outermost operation of a size that is neither a constant nor one symbol.
  enum class Operation : std::uint8_t { kSum, kProduct, kQuotient, kMin, kMax };
  struct Parts;
  [[nodiscard]] Parts parts() const;

  friend Dim operator+(const Dim& a, const Dim& b);
  friend Dim operator-(const Dim& a, const Dim& b);
  friend Dim operator*(const Dim& a, const Dim& b);
  friend Dim floor_div(const Dim& a, const Dim& b);
  friend Dim min(const Dim& a, const Dim& b);
  friend Dim max(const Dim& a, const Dim& b);

  // An arbitrary total order, for containers and canonical forms. It does not compare magnitudes.
  [[nodiscard]] std::strong_ordering compare(const Dim& other) const;
  bool operator==(const Dim& other) const { return std::is_eq(compare(other)); }

 private:
  struct Atom;
  using Factors = std::vector<std::shared_ptr<const Atom>>;  // Sorted.
  struct Term {
    std::int64_t coefficient;
    Factors factors;
  };

  // Sorted by their factors, which none lacks; no coefficient is zero.
  using Terms = std::vector<Term>;

  Dim(std::int64_t constant, Terms terms);
  static Dim from_atom(Atom atom);
  static Dim from_term(Term term);
  static void add_term(Terms& terms, Term term);
  [[nodiscard]] std::span<const Term> terms() const;
  [[nodiscard]] std::optional<Dim> divide_exactly(const Dim& divisor) const;

  std::int64_t constant_;
  std::shared_ptr<const Terms> terms_;  // Shared, as a graph copies a few sizes into all its types.
};

struct Dim::Parts {
  Operation operation;
  Dim left;
  Dim right;
};

Dim floor_div(const Dim& a, const Dim& b);
Dim min(const Dim& a, const Dim& b);
Dim max(const Dim& a, const Dim& b);
inline Dim ceil_div(const Dim& a, const Dim& b) { return floor_div(a + b - 1, b); }
inline Dim round_up(const Dim& a, std::int64_t step) { return ceil_div(a, step) * step; }

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t step) {
  return ceil_div(a, step) * step;
}

// Something needs the value of a symbolic size. Importing again with concrete sizes gets past it.
class UnknownSize : public Error {
 public:
  explicit UnknownSize(const std::string& message, Dim needed = 0)
      : Error(absl::StatusCode::kFailedPrecondition, message), size(std::move(needed)) {}

  Dim size;  // Has the symbols whose values are needed, if it is known which those are.
};

// Two sizes must be equal, and may be, but it cannot be proven. Importing again with one bound to
// the other gets past it.
class SizeConflict : public UnknownSize {
 public:
  SizeConflict(const std::string& message, Dim a, Dim b)
      : UnknownSize(message), first(std::move(a)), second(std::move(b)) {}

  Dim first;
  Dim second;
};

// Throws unless `a == b`: SizeConflict if some values of the symbols could make it so.
void require_equal(const Dim& a, const Dim& b, const char* what);

}  // namespace fuseline
