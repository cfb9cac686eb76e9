#include "records/trace.h"

#include <array>
#include <utility>

#include "absl/strings/str_join.h"
#include "graph/element_type.h"
#include "graph/error.h"

namespace fuseline::records::detail {
namespace {

// How many levels of an expression a message spells out.
constexpr int kDescribedDepth = 3;

thread_local Trace* current_trace = nullptr;

}  // namespace

Trace::Trace() : outer_(std::exchange(current_trace, this)) { constant(0); }

Trace::~Trace() { current_trace = outer_; }

Trace& Trace::current() {
  if (current_trace == nullptr) invalid("a traced value is used outside records::compile");
  return *current_trace;
}

Term Trace::argument(std::string name, const Interval& interval) {
  const auto term = static_cast<Term>(terms_.size());
  terms_.push_back({Operation::kArgument, {}, interval});
  argument_names_[term] = std::move(name);
  return term;
}

Term Trace::constant(Wide value) {
  const auto [entry, is_new] = constants_.try_emplace(value, terms_.size());
  if (is_new) terms_.push_back({Operation::kConstant, {}, {value, value}});
  return entry->second;
}

Term Trace::apply(Operation operation, ElementType type, Term a, Term b, Overflow overflow) {
  TermDefinition definition = {operation, {a, b}};
  if (const std::optional<std::string> reason = undefined_behaviour(definition, type)) {
    return refuse(absl::StrCat("`", describe(definition, kDescribedDepth), "` may ", *reason));
  }
  definition.interval = result_interval(operation, interval(a), interval(b));
  if (definition.interval.fits(type)) {
    const std::optional<Term> same = unchanged_operand(operation, a, b);
    return same ? *same : define(std::move(definition));
  }
  if (overflow == Overflow::kRefuse) {
    return refuse(absl::StrCat("`", describe(definition, kDescribedDepth), "` may overflow ",
                               name_of(type), ": its operands lie in ", interval(a).to_string(),
                               " and ", interval(b).to_string()));
  }
  return define({operation, {a, b}, Interval::of(type), type});
}

Term Trace::convert(Term term, ElementType type, Overflow overflow) {
  const Interval range = interval(term);
  if (range.fits(type)) return term;
  if (type == ElementType::kBool) {
    const Term is_zero = apply(Operation::kEqual, type, term, 0, overflow);
    return apply(Operation::kXor, type, is_zero, constant(1), overflow);
  }
  if (overflow == Overflow::kRefuse) {
    return refuse(absl::StrCat("`", describe(term, kDescribedDepth), "` may not fit ",
                               name_of(type), ": it lies in ", range.to_string()));
  }
  if (range.is_point()) return constant(wrapped(range.low, type));
  return define({Operation::kWrap, {term}, Interval::of(type), type});
}

Term Trace::choose(Term condition, Term if_true, Term if_false) {
  if (interval(condition).is_point()) return interval(condition).low != 0 ? if_true : if_false;
  if (if_true == if_false) return if_true;
  return define({Operation::kSelect,
                 {condition, if_true, if_false},
                 hull(interval(if_true), interval(if_false))});
}

void Trace::require_index(Term index, std::size_t size) {
  if (Interval{0, Wide{size} - 1}.contains(interval(index))) return;
  refuse(absl::StrCat("the index `", describe(index, kDescribedDepth),
                      "` may be out of bounds: it lies in ", interval(index).to_string(),
                      ", and the array has ", size, " elements"));
}

Interval Trace::interval(Term term) const {
  if (term >= std::ssize(terms_)) invalid("a traced value has outlived its records::compile");
  return terms_[term].interval;
}

Term Trace::define(TermDefinition definition) {
  if (definition.interval.is_point()) return constant(definition.interval.low);
  const auto [entry, is_new] = known_.try_emplace(
      {definition.operation, definition.operands, definition.wraps_to}, terms_.size());
  if (is_new) terms_.push_back(std::move(definition));
  return entry->second;
}

std::optional<std::string> Trace::undefined_behaviour(const TermDefinition& definition,
                                                      ElementType type) const {
  using enum Operation;
  const Interval a = interval(definition.operands[0]);
  const Interval b = interval(definition.operands[1]);
  if (definition.operation == kDiv || definition.operation == kRem) {
    if (b.contains({0, 0})) return "divide by zero: the divisor lies in " + b.to_string();
    if (!result_interval(kDiv, a, b).fits(type)) {
      return absl::StrCat("overflow ", name_of(type), " when the divisor is -1");
    }
  }
  if ((definition.operation == kShiftLeft || definition.operation == kShiftRight) &&
      !Interval{0, 8 * size_of(type) - 1}.contains(b)) {
    return absl::StrCat("shift by more than ", name_of(type), " allows: the count lies in ",
                        b.to_string());
  }
  return std::nullopt;
}

// Finds x + 0, flag && true and the like, which the first turn of a loop is full of.
std::optional<Term> Trace::unchanged_operand(Operation operation, Term a, Term b) const {
  using enum Operation;
  const auto leaves_alone = [&](Term neutral, Term other) {
    if (operation == kAnd) {
      return interval(neutral) == Interval{1, 1} && interval(other).fits(ElementType::kBool);
    }
    if (operation == kMul) return interval(neutral) == Interval{1, 1};
    return (operation == kAdd || operation == kOr || operation == kXor) && neutral == 0;
  };
  if (leaves_alone(a, b)) return b;
  if (leaves_alone(b, a)) return a;
  return std::nullopt;
}

std::string Trace::describe(Term term, int depth) const {
  const TermDefinition& definition = terms_[term];
  if (definition.operation == Operation::kArgument) return argument_names_.at(term);
  if (definition.operation == Operation::kConstant) return to_text(definition.interval.low);
  return depth > 0 ? describe(definition, depth) : "...";
}

std::string Trace::describe(const TermDefinition& definition, int depth) const {
  constexpr std::array kNames = {"+", "-",   "*",   "/",  "%", "<<", ">>",     "&",   "|",
                                 "^", "min", "max", "==", "<", "<=", "select", "wrap"};
  const std::string name = kNames.at(static_cast<std::size_t>(definition.operation));
  std::vector<std::string> operands;
  for (const Term operand : definition.operands) operands.push_back(describe(operand, depth - 1));
  if (std::isalpha(name[0]) != 0) {
    return absl::StrCat(name, "(", absl::StrJoin(operands, ", "), ")");
  }
  const std::string infix = absl::StrJoin(operands, " " + name + " ");
  return depth < kDescribedDepth ? "(" + infix + ")" : infix;
}

Term Trace::refuse(std::string reason) {
  if (!refusal_) refusal_ = std::move(reason);
  return 0;
}

Term constant(Integer value) { return Trace::current().constant(value_of(value)); }

Term apply(Operation operation, ElementType type, Term a, Term b, Overflow overflow) {
  return Trace::current().apply(operation, type, a, b, overflow);
}

Term convert(Term term, ElementType type, Overflow overflow) {
  return Trace::current().convert(term, type, overflow);
}

Term choose(Term condition, Term if_true, Term if_false) {
  return Trace::current().choose(condition, if_true, if_false);
}

void require_index(Term index, std::size_t size) { Trace::current().require_index(index, size); }

}  // namespace fuseline::records::detail
