#include "records/onnx_writer.h"

#include <algorithm>
#include <array>
#include <map>

#include "fuseline/graph_builder.h"
#include "graph/host_tensor.h"
#include "serialization/onnx/onnx_model.h"

namespace fuseline::records::detail {
namespace {

// The first with the bitwise ops.
constexpr int kRecordOpset = 18;

// With more than `least_bits` bits.
ElementType narrowest_integer(const Interval& interval, Wide least_bits = 0) {
  using enum ElementType;
  for (const ElementType type :
       {kUInt8, kInt8, kUInt16, kInt16, kUInt32, kInt32, kUInt64, kInt64}) {
    if (interval.fits(type) && 8 * size_of(type) > least_bits) return type;
  }
  internal_error("no type holds ", interval.to_string());
}

ElementType unsigned_counterpart(ElementType type) {
  const Interval range = Interval::of(type);
  return narrowest_integer({0, range.high - range.low});
}

// ONNX Runtime has Where, Min and Max for no 16-bit integer, and Where for no bool or uint64.
ElementType type_to_compare_in(ElementType type) {
  return size_of(type) == 2 ? ElementType::kInt32 : type;
}

ElementType type_to_choose_in(ElementType type) {
  if (type == ElementType::kBool) return ElementType::kUInt8;
  return type == ElementType::kUInt64 ? ElementType::kInt64 : type_to_compare_in(type);
}

class ModelWriter {
 public:
  explicit ModelWriter(const Trace& trace)
      : terms_(trace.terms()), homes_(terms_.size()), varies_(terms_.size()) {}

  void read(const Field& field, std::span<const Term> leaves) {
    const Value input = graph_.input(field.name, field.type, {"records", field.width()});
    for (std::int64_t i = 0; const Term leaf : leaves) {
      const Value column = leaves.size() == 1
                               ? input
                               : graph_.node("Slice", {input, index(i), index(i + 1), index(1)});
      if (!any_column_) any_column_ = column;
      keep(leaf, {column, field.type});
      varies_[leaf] = true;
      ++i;
    }
  }

  void compute(Term term) {
    const TermDefinition& definition = terms_[term];
    if (definition.operands.empty()) return;
    keep(term, write(definition));
    varies_[term] = std::ranges::any_of(definition.operands,
                                        [&](Term operand) -> bool { return varies_[operand]; });
  }

  void give(const Field& field, std::span<const Term> leaves) {
    std::vector<Value> columns;
    for (const Term leaf : leaves) {
      const Value value = as(leaf, field.type);
      columns.push_back(varies_[leaf]
                            ? value
                            : graph_.node("Expand", {value, graph_.node("Shape", {*any_column_})}));
    }
    graph_.output(field.name,
                  columns.size() == 1 ? columns[0] : graph_.node("Concat", columns, {{"axis", 1}}));
  }

  [[nodiscard]] Model build() const { return value_or_throw(graph_.build()); }

 private:
  using Value = GraphBuilder::Value;
  using enum Operation;

  struct Held {
    Value value;
    ElementType type;
  };

  void keep(Term term, const Held& held) {
    homes_[term] = held.type;
    forms_[{term, held.type}] = held.value;
  }

  Value index(std::int64_t value) {
    if (!indices_.contains(value)) indices_[value] = graph_.integers({value});
    return indices_[value];
  }

  Value number(Wide value, ElementType type) {
    const auto bits = static_cast<std::int64_t>(value);
    return graph_.constant(tensor_of_integers(type, {}, {&bits, 1}));
  }

  Value cast(const Value& value, ElementType from, ElementType to) {
    return from == to ? value : graph_.node("Cast", {value}, {{"to", onnx_code_of(to)}});
  }

  // The term in `type`, wrapped if it does not fit.
  Value as(Term term, ElementType type) {
    const auto [entry, is_new] = forms_.try_emplace({term, type});
    if (!is_new) return entry->second;
    const TermDefinition& definition = terms_[term];
    return entry->second = definition.operation == kConstant
                               ? number(definition.interval.low, type)
                               : cast(forms_.at({term, homes_[term]}), homes_[term], type);
  }

  [[nodiscard]] bool is_flag(Term term) const {
    return terms_[term].operation == kConstant ? terms_[term].interval.fits(ElementType::kBool)
                                               : homes_[term] == ElementType::kBool;
  }

  // A type for `operands` and the result.
  [[nodiscard]] ElementType working_type(const TermDefinition& definition,
                                         std::span<const Term> operands,
                                         Wide least_bits = 0) const {
    Interval all = definition.interval;
    for (const Term operand : operands) all = hull(all, terms_[operand].interval);
    return definition.wraps_to ? *definition.wraps_to : narrowest_integer(all, least_bits);
  }

  Held write(const TermDefinition& definition) {
    const std::vector<Term>& operands = definition.operands;
    const Operation operation = definition.operation;
    if (operation == kSelect) return write_select(definition);
    if (operation == kShiftLeft || operation == kShiftRight) return write_shift(definition);
    ElementType type = working_type(definition, operands);
    if (operation == kMin || operation == kMax) type = type_to_compare_in(type);
    if (operation == kWrap) return {as(operands[0], type), type};
    if (operation >= kAnd && operation <= kXor && is_flag(operands[0]) && is_flag(operands[1])) {
      return {write_logic(operation, operands[0], operands[1]), ElementType::kBool};
    }
    constexpr std::array kOps = {"Add", "Sub", "Mul",        "Div",       "Mod",
                                 "",    "",    "BitwiseAnd", "BitwiseOr", "BitwiseXor",
                                 "Min", "Max", "Equal",      "Less",      "LessOrEqual"};
    std::vector<Value> values = {as(operands[0], type), as(operands[1], type)};
    const Interval right = terms_[operands[1]].interval;
    if ((operation == kDiv || operation == kRem) && !right.is_point()) {
      // The ranges rule out zero. Saying so spares a check, which would split the kernel.
      values[1] = right.low > 0 ? graph_.node("Max", {values[1], number(1, type)})
                                : graph_.node("Min", {values[1], number(-1, type)});
    }
    if (operation == kRem && is_signed_integer(type)) {
      return {graph_.node("Mod", values, {{"fmod", 1}}), type};
    }
    return {graph_.node(kOps.at(static_cast<std::size_t>(operation)), values),
            operation >= kEqual ? ElementType::kBool : type};
  }

  Value write_logic(Operation operation, Term a, Term b) {
    const Value left = as(a, ElementType::kBool);
    if (operation == kXor && terms_[b].interval == Interval{1, 1}) {
      return graph_.node("Not", {left});
    }
    const char* disjunction = operation == kOr ? "Or" : "Xor";
    return graph_.node(operation == kAnd ? "And" : disjunction, {left, as(b, ElementType::kBool)});
  }

  Held write_select(const TermDefinition& definition) {
    const std::vector<Term>& operands = definition.operands;
    const ElementType type = is_flag(operands[1]) && is_flag(operands[2])
                                 ? ElementType::kBool
                                 : working_type(definition, {});
    const ElementType chosen = type_to_choose_in(type);
    const Value choice = graph_.node("Where", {as(operands[0], ElementType::kBool),
                                               as(operands[1], chosen), as(operands[2], chosen)});
    return {cast(choice, chosen, type), type};
  }

  // ONNX shifts only unsigned types. A negative number shifts right as its complement does.
  Held write_shift(const TermDefinition& definition) {
    const Term value = definition.operands[0];
    const Term count = definition.operands[1];
    const ElementType type = working_type(definition, {&value, 1}, terms_[count].interval.high);
    const ElementType bits = unsigned_counterpart(type);
    const bool is_left = definition.operation == kShiftLeft;
    const auto shift = [&](const Value& operand) {
      return graph_.node("BitShift", {operand, as(count, bits)},
                         {{"direction", is_left ? "LEFT" : "RIGHT"}});
    };
    const bool may_be_negative = !is_left && terms_[value].interval.low < 0;
    if (!may_be_negative) return {cast(shift(as(value, bits)), bits, type), type};
    const Value is_negative = graph_.node("Less", {as(value, type), as(0, type)});
    const Value signs =
        graph_.node("Sub", {as(0, bits), cast(is_negative, ElementType::kBool, bits)});
    const Value shifted = graph_.node(
        "BitwiseXor", {shift(graph_.node("BitwiseXor", {as(value, bits), signs})), signs});
    return {cast(shifted, bits, type), type};
  }

  const std::vector<TermDefinition>& terms_;
  GraphBuilder graph_{kRecordOpset};
  std::vector<ElementType> homes_;  // The type that each term is computed in.
  std::vector<bool> varies_;        // Whether it has a value for each record, or one for all.
  std::map<std::pair<Term, ElementType>, Value> forms_;
  std::map<std::int64_t, Value> indices_;
  std::optional<Value> any_column_;
};

}  // namespace

Model write_model(const Trace& trace, const std::vector<bool>& live, const Codec& codec,
                  std::span<const Term> arguments, std::span<const Term> results) {
  ModelWriter writer(trace);
  for (const Field& field : codec.inputs()) {
    writer.read(field, arguments.first(field.width()));
    arguments = arguments.subspan(field.width());
  }
  for (Term term = 0; term < std::ssize(live); ++term) {
    if (live[term]) writer.compute(term);
  }
  for (const Field& field : codec.outputs()) {
    writer.give(field, results.first(field.width()));
    results = results.subspan(field.width());
  }
  return writer.build();
}

}  // namespace fuseline::records::detail
