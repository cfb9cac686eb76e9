#include "backends/cuda/codegen/element_text.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "backends/cuda/codegen/emitter.h"
#include "backends/cuda/codegen/expression.h"
#include "ops/reduction.h"
#include "ops/source.h"

namespace fuseline::cuda {
namespace {

using absl::StrAppend;
using absl::StrCat;
using absl::Substitute;
using absl::SubstituteAndAppend;

std::string pack_type(ElementType type, int width) {
  return StrCat("Pack<", storage_type_name(type), ", ", width, ">");
}

ReduceKind kind_of_accumulator(const Instruction& accumulator) {
  return accumulator.node->as<Reduce>()->kind;
}

std::string staged_field(int records, const Affine& offset) {
  return StrCat("staged.r", records, ".own() + ", offset.start.constant());
}

}  // namespace

std::string accumulator_type(const Instruction& accumulator) {
  constexpr std::array kTemplates = {"Sum", "Sum", "Moments", "Product", "Minimum", "Maximum"};
  const ReduceKind kind = kind_of_accumulator(accumulator);
  const char* element = compute_type_name(accumulator.type);
  if (!is_real(accumulator.type) && kind != ReduceKind::kMin && kind != ReduceKind::kMax) {
    element = is_signed_integer(accumulator.type) ? "int64_t" : "uint64_t";
  }
  return StrCat(kTemplates.at(static_cast<std::size_t>(kind)), "<", element, ">");
}

std::string over_lanes(int lanes, const std::string& statements) {
  return Substitute("#pragma unroll\n    for (int lane = 0; lane < $0; ++lane) {\n$1    }\n", lanes,
                    statements);
}

std::string ElementWriter::parameter(const BodyParameter& wanted) {
  const auto position = std::ranges::find(parameters_, wanted) - parameters_.begin();
  if (position == std::ssize(parameters_)) parameters_.push_back(wanted);
  return StrCat("p", position);
}

std::string ElementWriter::size(const Dim& size, BodyParameter::Kind kind) {
  return parameter({.kind = kind, .type = "int64_t", .size = size});
}

std::string ElementWriter::quotient(const std::string& number, const Dim& divisor) {
  if (divisor == 1) return number;
  const std::string multiplier = size(divisor, BodyParameter::Kind::kMultiplier);
  return Substitute("divide_index($0, $1, $2)", number, multiplier,
                    size(divisor, BodyParameter::Kind::kShift));
}

std::string ElementWriter::index(const Affine& index) {
  std::vector<std::string> terms;
  for (const auto& [id, stride] : index.strides) {
    terms.push_back(StrCat("i", id, stride == 1 ? "" : " * " + size(stride)));
  }
  if (index.start != 0) terms.push_back(size(index.start));
  return terms.empty() ? "0" : StrCat("(", absl::StrJoin(terms, " + "), ")");
}

std::string ElementWriter::source_pointer(const Value* source) {
  return parameter({.kind = BodyParameter::Kind::kSource,
                    .type = StrCat("const ", storage_type_name(source->element()), "*"),
                    .source = source});
}

std::string ElementWriter::result_pointer(int result, ElementType type) {
  return parameter({.kind = BodyParameter::Kind::kResult,
                    .type = StrCat(storage_type_name(type), "*"),
                    .result = result});
}

std::string ElementWriter::element(const std::string& pointer, const Affine& offset) {
  return StrCat(pointer, " + ", index(offset));
}

std::string ElementWriter::load_address(int id) {
  const Instruction& load = at(id);
  if (load.staged) return staged_field(*load.staged, load.index);
  if (layout_.staging && layout_.staging->takes(load)) return StrCat("row_v", id, " + reduced");
  return element(source_pointer(load.source), load.index);
}

std::string ElementWriter::store_address(int id) {
  const Store& store = nest_.stores[id];
  if (store.staged) return staged_field(*store.staged, store.index);
  if (layout_.staging && !store.is_shared) return StrCat("row_s", id, " + reduced");
  return element(result_pointer(store.result, at(store.values[0]).type), store.index);
}

std::string ElementWriter::test(const IndexTest& test) {
  return index(test.index) + (test.is_negative ? " < 0" : " >= 0");
}

// Defines `number % extent` as variable `id`, and returns the name of `number / extent`.
std::string ElementWriter::take_digit(std::string& text, int id, const std::string& number) {
  const Dim& extent = nest_.variables[id].extent;
  const std::string rest = quotient(number, extent);
  SubstituteAndAppend(&text, "    const int64_t q$0 = $1, i$0 = $2 - q$0 * $3;\n", id, rest, number,
                      size(extent));
  return StrCat("q", id);
}

std::string ElementWriter::coordinates() {
  std::string text;
  for (const auto& [axes, flat] : {std::pair(nest_.kept, "kept"), {nest_.reduced, "reduced"}}) {
    std::string number = flat;
    for (int i = static_cast<int>(axes.size()) - 1; i > 0; --i) {
      number = take_digit(text, axes[i], number);
    }
    if (!axes.empty()) StrAppend(&text, "    const int64_t i", axes[0], " = ", number, ";\n");
  }
  for (int id = 0; const IndexVariable& digit : nest_.variables) {
    if (digit.number) take_digit(text, id, quotient(index(*digit.number), digit.unit));
    ++id;
  }
  return text;
}

Dim ElementWriter::lane_stride(const Affine& index) const {
  return lanes_ > 1 ? index.stride(nest_.lane_axis()) : 0;
}

int ElementWriter::load_width(int id) const {
  return lane_stride(at(id).index) != 0 ? lanes_ : at(id).width;
}

std::string ElementWriter::loaded_type(int id) const {
  return pack_type(at(id).type, load_width(id));
}

std::string ElementWriter::load(int id) {
  const Instruction& load = at(id);
  const std::string address = load_address(id);
  const Dim stride = lane_stride(load.index);
  std::string pack;
  if (stride == 0 || stride == 1) {
    const bool is_aligned = stride == 0 || layout_.aligns(load.index);
    pack = Substitute("$0<$1>($2)", is_aligned ? "load_pack" : "load_unaligned_pack",
                      load_width(id), address);
  } else {
    pack = Substitute("gather_pack<$0>($1, $2)", lanes_, address, size(stride));
  }
  if (load.tests.empty()) return pack;
  std::vector<std::string> tests;
  for (const IndexTest& guard : load.tests) tests.push_back(test(guard));
  return Substitute("($0 ? $1 : $2{})", absl::StrJoin(tests, " && "), pack, loaded_type(id));
}

std::string ElementWriter::value(int id) const {
  return at(id).is_shared ? StrCat("row.v", id, row_lane()) : StrCat("v", id);
}

int ElementWriter::accumulator_of(int id) const {
  const auto variance = std::ranges::find_if(nest_.instructions, [&](const Instruction& other) {
    return other.kind == Instruction::Kind::kAccumulator &&
           kind_of_accumulator(other) == ReduceKind::kVariance && other.operands == at(id).operands;
  });
  const bool shares =
      kind_of_accumulator(at(id)) == ReduceKind::kMean && variance != nest_.instructions.end();
  return shares ? static_cast<int>(variance - nest_.instructions.begin()) : id;
}

std::string ElementWriter::accumulator_result(int id) const {
  const ReduceKind kind = kind_of_accumulator(at(id));
  const char* member = kind == ReduceKind::kVariance ? "variance(count)" : "value";
  return Substitute("accumulators.v$0[lane].$1", accumulator_of(id),
                    kind == ReduceKind::kMean ? "mean(count)" : member);
}

std::string ElementWriter::choose(const Instruction& choice) {
  std::string text;
  for (std::size_t i = 0; i < choice.tests.size(); ++i) {
    StrAppend(&text, test(choice.tests[i]), " ? ", value(choice.operands[i]), " : ");
  }
  return text + value(choice.operands.back());
}

std::string ElementWriter::gather(const Instruction& load) {
  const std::string place = value(load.operands[0]);
  std::string guards = Substitute("static_cast<uint64_t>($0) < $1", place, size(load.extent));
  for (const IndexTest& guard : load.tests) StrAppend(&guards, " && ", test(guard));
  std::string address = StrCat(element(source_pointer(load.source), load.index), " + ", place);
  if (load.step != 1) StrAppend(&address, " * ", size(load.step));
  if (const Dim stride = lane_stride(load.index); stride != 0) {
    StrAppend(&address, " + lane", stride == 1 ? "" : " * " + size(stride));
  }
  return Substitute("($0 ? load_pack<1>($1) : $2{})[0]", guards, address, pack_type(load.type, 1));
}

// The value of an instruction at `lane`.
std::string ElementWriter::expression(int id) {
  const Instruction& instruction = at(id);
  const Dim stride = lane_stride(instruction.index);
  switch (instruction.kind) {
    case Instruction::Kind::kZero:
      return "0";
    case Instruction::Kind::kLiteral:
      return literal(instruction.node->as<Constant>()->value);
    case Instruction::Kind::kIndex: {
      const std::string first = index(instruction.index);
      return stride == 0 ? first : StrCat(first, " + lane * ", size(stride));
    }
    case Instruction::Kind::kLoad:
      return StrCat(pack_of(id), stride != 0 ? "[lane]" : StrCat("[", instruction.pick, "]"));
    case Instruction::Kind::kGather:
      return gather(instruction);
    case Instruction::Kind::kCompute: {
      std::vector<std::string> operands;
      for (const int operand : instruction.operands) operands.push_back(value(operand));
      return emit_op(*instruction.node, operands, precision_);
    }
    case Instruction::Kind::kChoose:
      return choose(instruction);
    case Instruction::Kind::kAccumulator:
      return accumulator_result(id);
  }
  internal_error("no such instruction");
}

std::string ElementWriter::pack_of(int id) {
  if (at(id).is_early) return StrCat("loaded.v", id);
  return at(id).is_repeated ? StrCat("repeated.v", id) : load(id);
}

std::string ElementWriter::with_stores(int lanes, std::string statements,
                                       const std::function<bool(const Store&)>& wanted) {
  std::string before;
  std::string after;
  for (int id = 0; id < std::ssize(nest_.stores); ++id) {
    const Store& store = nest_.stores[id];
    if (!wanted(store)) continue;
    const ElementType type = at(store.values[0]).type;
    const int width = lanes * static_cast<int>(store.values.size());
    StrAppend(&before, "    ", pack_type(type, width), " s", id, " = {};\n");
    for (int field = 0; const int stored : store.values) {
      SubstituteAndAppend(&statements, "      s$0.set(lane + $1, $2);\n", id, field++,
                          value(only_rounds(at(stored).node) ? at(stored).operands[0] : stored));
    }
    SubstituteAndAppend(&after, "    store_pack($0, s$1);\n", store_address(id), id);
  }
  return StrCat(before, over_lanes(lanes, statements), after);
}

}  // namespace fuseline::cuda
