// What a function did with traced values. Terms are whole numbers with known intervals; C++ types
// matter only to the checks, and where a result wraps.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "records/interval.h"

namespace fuseline::records::detail {

struct TermDefinition {
  Operation operation;
  std::vector<Term> operands;  // Earlier terms.
  Interval interval;
  // Set if the result is the low bits of the exact one.
  std::optional<ElementType> wraps_to;
};

// While one exists, the traced values of its thread belong to it.
class Trace {
 public:
  Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  static Trace& current();

  Term argument(std::string name, const Interval& interval);
  Term constant(Wide value);
  // These have the contracts of their namesakes in record_core.h.
  Term apply(Operation operation, ElementType type, Term a, Term b, Overflow overflow);
  Term convert(Term term, ElementType type, Overflow overflow);
  Term choose(Term condition, Term if_true, Term if_false);
  void require_index(Term index, std::size_t size);

  [[nodiscard]] const std::vector<TermDefinition>& terms() const { return terms_; }
  // The first thing that may go wrong, if any. The trace goes on past it, but means nothing.
  [[nodiscard]] const std::optional<std::string>& refusal() const { return refusal_; }

 private:
  [[nodiscard]] Interval interval(Term term) const;
  Term define(TermDefinition definition);
  [[nodiscard]] std::optional<std::string> undefined_behaviour(const TermDefinition& definition,
                                                               ElementType type) const;
  [[nodiscard]] std::optional<Term> unchanged_operand(Operation operation, Term a, Term b) const;
  [[nodiscard]] std::string describe(Term term, int depth) const;
  [[nodiscard]] std::string describe(const TermDefinition& definition, int depth) const;
  Term refuse(std::string reason);

  Trace* outer_;
  std::vector<TermDefinition> terms_;
  std::map<Term, std::string> argument_names_;
  std::map<Wide, Term> constants_;
  std::map<std::tuple<Operation, std::vector<Term>, std::optional<ElementType>>, Term> known_;
  std::optional<std::string> refusal_;
};

}  // namespace fuseline::records::detail
