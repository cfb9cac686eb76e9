#include "graph/dim.h"

#include <algorithm>
#include <utility>

namespace fuseline {
namespace {

// Each step of a model can double a size's length, and all work on it is in proportion to that.
constexpr int kMostAtoms = 1024;

std::int64_t checked_add(std::int64_t a, std::int64_t b) {
  std::int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) invalid("a size overflows 64 bits: ", a, " + ", b);
  return sum;
}

std::int64_t checked_multiply(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) invalid("a size overflows 64 bits: ", a, " * ", b);
  return product;
}

std::int64_t floor_quotient(std::int64_t a, std::int64_t b) {
  if (b == 0) invalid("a size is divided by zero");
  if (b == -1) return checked_multiply(a, -1);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

constexpr auto kAtomOrder = [](const auto& a, const auto& b) { return a->compare(*b); };
constexpr auto kAtomLess = [](const auto& a, const auto& b) { return std::is_lt(a->compare(*b)); };

template <class Factors>
std::strong_ordering compare_factors(const Factors& a, const Factors& b) {
  return std::lexicographical_compare_three_way(a.begin(), a.end(), b.begin(), b.end(), kAtomOrder);
}

}  // namespace

struct Dim::Atom {
  enum class Kind : std::uint8_t { kSymbol, kQuotient, kMin, kMax };

  Kind kind;
  std::string name;
  Dim left;
  Dim right;
  int atoms = 1;  // This one and those inside it, each as often as it would be written.

  // Throws past the limit, so that the model is imported with concrete sizes.
  static int count_in(std::span<const Term> terms, int count = 0) {
    for (const Term& term : terms) {
      for (const auto& factor : term.factors) count += factor->atoms;
    }
    if (count > kMostAtoms) throw UnknownSize("a size is too intricate to keep open");
    return count;
  }

  [[nodiscard]] std::strong_ordering compare(const Atom& other) const {
    if (kind != other.kind) return kind <=> other.kind;
    if (kind == Kind::kSymbol) return name <=> other.name;
    const auto order = left.compare(other.left);
    return std::is_neq(order) ? order : right.compare(other.right);
  }

  [[nodiscard]] bool is_nonnegative() const {
    if (kind == Kind::kMax) return left.is_nonnegative() || right.is_nonnegative();
    return left.is_nonnegative() && right.is_nonnegative();
  }

  [[nodiscard]] std::int64_t evaluate(const Sizes& sizes) const {
    if (kind == Kind::kSymbol) {
      const auto found = sizes.find(name);
      if (found == sizes.end()) throw UnknownSize(absl::StrCat("size '", name, "' is not given"));
      return found->second;
    }
    const std::int64_t a = left.evaluate(sizes);
    const std::int64_t b = right.evaluate(sizes);
    if (kind == Kind::kQuotient) return floor_quotient(a, b);
    return kind == Kind::kMin ? std::min(a, b) : std::max(a, b);
  }

  [[nodiscard]] std::string to_string() const {
    if (kind == Kind::kSymbol) return name;
    const char* extremum = kind == Kind::kMin ? "min(" : "max(";
    return absl::StrCat(kind == Kind::kQuotient ? "div(" : extremum, left.to_string(), ",",
                        right.to_string(), ")");
  }
};

Dim Dim::symbol(std::string name) {
  return from_atom({.kind = Atom::Kind::kSymbol, .name = std::move(name)});
}

Dim::Dim(std::int64_t constant, Terms terms)
    : constant_(constant),
      terms_(terms.empty() ? nullptr : std::make_shared<const Terms>(std::move(terms))) {}

Dim Dim::from_atom(Atom atom) {
  atom.atoms = Atom::count_in(atom.left.terms(), Atom::count_in(atom.right.terms(), 1));
  return from_term({1, {std::make_shared<const Atom>(std::move(atom))}});
}

Dim Dim::from_term(Term term) {
  if (term.factors.empty() || term.coefficient == 0) return term.coefficient;
  return {0, {std::move(term)}};
}

void Dim::add_term(Terms& terms, Term term) {
  if (term.coefficient == 0) return;
  const auto place = std::ranges::find_if(terms, [&](const Term& other) {
    return std::is_gteq(compare_factors(other.factors, term.factors));
  });
  if (place == terms.end() || std::is_neq(compare_factors(place->factors, term.factors))) {
    terms.insert(place, std::move(term));
    Atom::count_in(terms);
    return;
  }
  place->coefficient = checked_add(place->coefficient, term.coefficient);
  if (place->coefficient == 0) terms.erase(place);
}

std::span<const Dim::Term> Dim::terms() const {
  return terms_ != nullptr ? *terms_ : std::span<const Term>();
}

std::int64_t Dim::constant() const {
  if (!is_constant()) {
    throw UnknownSize(absl::StrCat("size '", to_string(), "' must be known"), *this);
  }
  return constant_;
}

std::optional<std::string> Dim::as_symbol() const {
  if (constant_ != 0 || terms().size() != 1) return std::nullopt;
  const auto& [coefficient, factors] = terms().front();
  if (coefficient != 1 || factors.size() != 1 || factors.front()->kind != Atom::Kind::kSymbol) {
    return std::nullopt;
  }
  return factors.front()->name;
}

std::set<std::string> Dim::symbols() const {
  std::set<std::string> names;
  for (const Term& term : terms()) {
    for (const auto& atom : term.factors) {
      if (atom->kind == Atom::Kind::kSymbol) names.insert(atom->name);
      names.merge(atom->left.symbols());
      names.merge(atom->right.symbols());
    }
  }
  return names;
}

bool Dim::is_nonnegative() const {
  return constant_ >= 0 && std::ranges::all_of(terms(), [](const Term& term) {
           return term.coefficient > 0 && std::ranges::all_of(term.factors, &Atom::is_nonnegative);
         });
}

bool Dim::is_multiple_of(std::int64_t factor) const { return divide_exactly(factor).has_value(); }

std::int64_t Dim::evaluate(const Sizes& sizes) const {
  std::int64_t sum = constant_;
  for (const Term& term : terms()) {
    std::int64_t product = term.coefficient;
    for (const auto& atom : term.factors) {
      product = checked_multiply(product, atom->evaluate(sizes));
    }
    sum = checked_add(sum, product);
  }
  return sum;
}

std::string Dim::to_string() const {
  std::string text;
  const auto plus = [&](std::int64_t next) { return next > 0 && !text.empty() ? "+" : ""; };
  for (const auto& [coefficient, factors] : terms()) {
    text += plus(coefficient);
    if (coefficient != 1) text += coefficient == -1 ? "-" : absl::StrCat(coefficient, "*");
    for (const auto& atom : factors) {
      absl::StrAppend(&text, &atom == factors.data() ? "" : "*", atom->to_string());
    }
  }
  if (constant_ != 0 || text.empty()) absl::StrAppend(&text, plus(constant_), constant_);
  return text;
}

Dim::Parts Dim::parts() const {
  if (is_constant() || as_symbol()) internal_error("size '", to_string(), "' has no parts");
  Term term = terms().front();
  const Dim first = from_term(term);
  if (first != *this) return {Operation::kSum, first, *this - first};

  if (const std::int64_t by = std::exchange(term.coefficient, 1); by != 1) {
    return {Operation::kProduct, from_term(term), by};
  }
  const Atom last = *term.factors.back();
  term.factors.pop_back();
  if (!term.factors.empty()) return {Operation::kProduct, from_term(term), from_atom(last)};
  const Operation extremum = last.kind == Atom::Kind::kMin ? Operation::kMin : Operation::kMax;
  return {last.kind == Atom::Kind::kQuotient ? Operation::kQuotient : extremum, last.left,
          last.right};
}

std::strong_ordering Dim::compare(const Dim& other) const {
  if (constant_ != other.constant_) return constant_ <=> other.constant_;
  if (terms_ == other.terms_) return std::strong_ordering::equal;
  return std::lexicographical_compare_three_way(
      terms().begin(), terms().end(), other.terms().begin(), other.terms().end(),
      [](const Term& a, const Term& b) {
        return a.coefficient != b.coefficient ? a.coefficient <=> b.coefficient
                                              : compare_factors(a.factors, b.factors);
      });
}

// Long division of polynomials, which succeeds if it leaves no remainder.
std::optional<Dim> Dim::divide_exactly(const Dim& divisor) const {
  if (divisor == 0) return std::nullopt;
  // The first of the highest degree. Multiplying by a term keeps the same one in the lead.
  const auto leading_term = [](const Dim& dim) {
    if (dim.is_constant()) return Term{dim.constant_, {}};
    return *std::ranges::max_element(*dim.terms_, {},
                                     [](const Term& term) { return term.factors.size(); });
  };
  const Term by = leading_term(divisor);
  Dim quotient;
  for (Dim rest = *this; rest != 0;) {
    const Term term = leading_term(rest);
    Term part = {floor_quotient(term.coefficient, by.coefficient), {}};
    std::ranges::set_difference(term.factors, by.factors, std::back_inserter(part.factors),
                                kAtomLess);
    if (checked_multiply(part.coefficient, by.coefficient) != term.coefficient ||
        part.factors.size() + by.factors.size() != term.factors.size()) {
      return std::nullopt;
    }
    const Dim step = from_term(std::move(part));
    quotient = quotient + step;
    rest = rest - step * divisor;
  }
  return quotient;
}

Dim operator+(const Dim& a, const Dim& b) {
  const std::int64_t constant = checked_add(a.constant_, b.constant_);
  if (a.is_constant() || b.is_constant()) {
    Dim sum = a.is_constant() ? b : a;
    sum.constant_ = constant;
    return sum;
  }
  Dim::Terms terms = *a.terms_;
  for (const Dim::Term& term : b.terms()) Dim::add_term(terms, term);
  return {constant, std::move(terms)};
}

Dim operator-(const Dim& a, const Dim& b) { return a + b * -1; }

Dim operator*(const Dim& a, const Dim& b) {
  if (a == 1 || b == 1) return a == 1 ? b : a;
  Dim::Terms terms;
  for (const Dim::Term& right : b.terms()) {
    Dim::add_term(terms, {checked_multiply(a.constant_, right.coefficient), right.factors});
  }
  for (const Dim::Term& left : a.terms()) {
    Dim::add_term(terms, {checked_multiply(left.coefficient, b.constant_), left.factors});
    for (const Dim::Term& right : b.terms()) {
      Dim::Term term = {checked_multiply(left.coefficient, right.coefficient), {}};
      std::ranges::merge(left.factors, right.factors, std::back_inserter(term.factors), kAtomLess);
      Dim::add_term(terms, std::move(term));
    }
  }
  return {checked_multiply(a.constant_, b.constant_), std::move(terms)};
}

Dim floor_div(const Dim& a, const Dim& b) {
  if (b.is_constant() && (a.is_constant() || b.constant_ == 0)) {
    return floor_quotient(a.constant_, b.constant_);
  }
  if (a == b) return 1;
  if (std::optional<Dim> exact = a.divide_exactly(b)) return *exact;
  if (!b.is_constant()) return Dim::from_atom({Dim::Atom::Kind::kQuotient, "", a, b});

  // Whole multiples of the divisor leave the quotient, so equal sizes keep one spelling.
  const Dim whole = floor_quotient(a.constant_, b.constant_);
  const Dim rest = a - whole * b;
  if (std::optional<Dim> exact = (rest - rest.constant_).divide_exactly(b)) return whole + *exact;
  // And a quotient of a quotient is one, as after two strided layers. Its divisor stays small.
  constexpr std::int64_t kLargestMerged = 1 << 20;
  const auto merges = [](const Dim& divisor) {
    return divisor.is_constant() && divisor.constant_ > 0 && divisor.constant_ <= kLargestMerged;
  };
  if (const Dim inner = rest - rest.constant_; !inner.as_symbol() && merges(b)) {
    const auto [operation, dividend, divisor] = inner.parts();
    if (operation == Dim::Operation::kQuotient && merges(divisor)) {
      return whole + floor_div(dividend + divisor * rest.constant_, divisor * b);
    }
  }
  return whole + Dim::from_atom({Dim::Atom::Kind::kQuotient, "", rest, b});
}

Dim min(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return std::min(a.constant_, b.constant_);
  if (std::is_gt(a.compare(b))) return min(b, a);
  if ((b - a).is_nonnegative()) return a;
  if ((a - b).is_nonnegative()) return b;
  return Dim::from_atom({Dim::Atom::Kind::kMin, "", a, b});
}

Dim max(const Dim& a, const Dim& b) {
  if (std::is_gt(a.compare(b))) return max(b, a);
  const Dim smaller = min(a, b);
  if (smaller == a) return b;
  if (smaller == b) return a;
  return Dim::from_atom({Dim::Atom::Kind::kMax, "", a, b});
}

void require_equal(const Dim& a, const Dim& b, const char* what) {
  if (a == b) return;
  const std::string message =
      absl::StrCat(what, " differ: ", a.to_string(), " and ", b.to_string());
  if (a.is_constant() && b.is_constant()) invalid(message);
  throw SizeConflict(message, a, b);
}

}  // namespace fuseline
