// Sequences, which import resolves: it keeps track of the tensors in each, and none is left to run.
#include "serialization/converters/converters.h"
#include "serialization/import/scope.h"

namespace fuseline {
namespace {

[[noreturn]] void refuse_open_sequence() {
  unsupported("a sequence must be resolved at import, but this one is a result of the model, or ",
              "passes through a loop that the data ends");
}

// Stands for the sequence of its operands. Its result means nothing, and only the ops here read it.
// Each has a type of its own, so an If or a Loop that gives one is taken to change shapes, and is
// resolved at import too.
struct Sequence {
  std::int64_t mark;

  static constexpr OpTraits kTraits = {.is_costly = true};  // It must not be folded.
  static std::string name() { return "Sequence"; }
  [[nodiscard]] std::string attributes() const { return absl::StrCat(mark); }
  [[nodiscard]] Types infer(const Types& operands) const {
    for (const Type& type : operands) require_same_element(operands.front(), type);
    return {{ElementType::kUInt8, {mark}}};
  }
  static void evaluate(const Evaluation& /*evaluation*/) { refuse_open_sequence(); }
};

const Values& members_of(const Value* sequence) {
  if (sequence->defined_by<Sequence>() == nullptr) refuse_open_sequence();
  return sequence->producer()->operands();
}

Values as_sequence(Conversion& node, Values members) {
  constexpr std::uint64_t kMarks = 1 << 16;  // A rare clash only has the model refused.
  const auto mark = static_cast<std::int64_t>(node.scope().number_for("sequence") % kMarks) + 1;
  return {node.emit(Sequence{mark}, std::move(members))};
}

// The position that an input gives, or else the last of the `places` that are possible.
std::int64_t position_in(const Conversion& node, int input, std::int64_t members,
                         std::int64_t places) {
  Value* given = node.optional_input(input);
  const std::int64_t stated = given != nullptr ? node.known_size(given).constant() : places - 1;
  const std::int64_t position = stated < 0 ? stated + members : stated;
  if (position < 0 || position >= places) {
    invalid("position ", stated, " is out of range for a sequence of ", members);
  }
  return position;
}

Values convert_sequence_construct(Conversion& node) {
  return as_sequence(node, node.inputs_from(0));
}

Values convert_sequence_at(Conversion& node) {
  const Values& members = members_of(node.input(0));
  return {members[position_in(node, 1, std::ssize(members), std::ssize(members))]};
}

Values convert_sequence_insert(Conversion& node) {
  Values members = members_of(node.input(0));
  members.insert(
      members.begin() + position_in(node, 2, std::ssize(members), std::ssize(members) + 1),
      node.input(1));
  return as_sequence(node, std::move(members));
}

Values convert_sequence_erase(Conversion& node) {
  Values members = members_of(node.input(0));
  members.erase(members.begin() + position_in(node, 1, std::ssize(members), std::ssize(members)));
  return as_sequence(node, std::move(members));
}

Values convert_sequence_length(Conversion& node) {
  return {node.size(std::ssize(members_of(node.input(0))))};
}

// An input that is a tensor goes whole to each call of the body.
Values convert_sequence_map(Conversion& node) {
  const auto body = node.required<std::shared_ptr<const OnnxGraph>>("body");
  const std::size_t count = members_of(node.input(0)).size();
  std::vector<Values> mapped(body->outputs.size());
  for (std::size_t i = 0; i < count; ++i) {
    Values arguments = node.inputs_from(0);
    for (Value*& argument : arguments) {
      if (argument->defined_by<Sequence>() == nullptr) continue;
      const Values& members = argument->producer()->operands();
      if (members.size() != count) invalid("the sequences have different lengths");
      argument = members[i];
    }
    const Values results = node.scope().import_subgraph(*body, arguments, node.scope().region());
    for (std::size_t k = 0; k < mapped.size(); ++k) mapped[k].push_back(results[k]);
  }
  Values sequences;
  for (const Values& members : mapped) sequences.push_back(as_sequence(node, members).front());
  return sequences;
}

Values convert_split_to_sequence(Conversion& node) {
  Value* x = node.input(0);
  const int axis = resolve_axis(node.integer("axis", 0), x->rank());
  const Dim extent = x->shape()[axis];
  Value* split = node.optional_input(1);
  Values parts;
  Dim start = 0;
  const auto cut = [&](const Dim& size) {
    Value* part = node.slice(x, axis, std::exchange(start, start + size), size);
    const bool keeps_axis = split != nullptr || node.flag("keepdims", true);
    parts.push_back(keeps_axis ? part : node.remove_axis(part, axis));
    node.scope().require_within_limits();
  };
  if (split != nullptr && split->rank() > 0) {
    for (const Dim& size : node.known_sizes(split)) cut(size);
    require_equal(start, extent, "the sum of the parts and the size of the axis");
  } else {
    const std::int64_t step = split != nullptr ? node.known_size(split).constant() : 1;
    if (step < 1) invalid("split must be positive, got ", step);
    while (start.constant() < extent.constant()) cut(min(step, extent - start));
  }
  return as_sequence(node, std::move(parts));
}

Values convert_concat_from_sequence(Conversion& node) {
  Values parts = members_of(node.input(0));
  if (parts.empty()) invalid("the sequence is empty");
  const bool stacks = node.flag("new_axis");
  const int axis =
      resolve_axis(node.required<std::int64_t>("axis"), parts[0]->rank() + (stacks ? 1 : 0));
  if (stacks) {
    for (Value*& part : parts) part = node.insert_axis(part, axis);
  }
  return {node.concat(std::move(parts), axis)};
}

}  // namespace

OpFamily sequence_ops() {
  return {
      {"ConcatFromSequence", convert_concat_from_sequence, 1, "axis new_axis"},
      {"SequenceAt", convert_sequence_at, 2},
      {"SequenceConstruct", convert_sequence_construct, kAnyCount},
      {"SequenceEmpty", convert_sequence_construct, 0, "dtype"},
      {"SequenceErase", convert_sequence_erase, 2},
      {"SequenceInsert", convert_sequence_insert, 3},
      {"SequenceLength", convert_sequence_length},
      {"SequenceMap", convert_sequence_map, kAnyCount, "body"},
      {"SplitToSequence", convert_split_to_sequence, 2, "axis keepdims"},
  };
}

}  // namespace fuseline
