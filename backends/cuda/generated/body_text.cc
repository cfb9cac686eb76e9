// Instruction i is the value `vi`, index variable i is `ii`, and parameter i is `pi`. Each function
// spells out all that it might need, and leaves it to the compiler to drop the rest.
#include "backends/cuda/generated/body_text.h"

#include <algorithm>
#include <array>
#include <functional>

#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "backends/cuda/expression.h"
#include "ops/pointwise.h"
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

// In kernels/approximate.cuh.
bool has_approximation(const Node& node) {
  using enum PointwiseKind;
  const Value* y = node.result();
  return y->element() != ElementType::kFloat64 &&
         (is_pointwise(y, kExp) || is_pointwise(y, kSigmoid) || is_pointwise(y, kSilu));
}

ReduceKind kind_of_total(const Instruction& total) { return total.node->as<Reduce>()->kind; }

std::string total_type(const Instruction& total) {
  constexpr std::array kTemplates = {"Sum", "Sum", "Moments", "Product", "Minimum", "Maximum"};
  const ReduceKind kind = kind_of_total(total);
  const char* element = compute_type_name(total.type);
  if (!is_real(total.type) && kind != ReduceKind::kMin && kind != ReduceKind::kMax) {
    element = is_signed_integer(total.type) ? "int64_t" : "uint64_t";
  }
  return StrCat(kTemplates.at(static_cast<std::size_t>(kind)), "<", element, ">");
}

class BodyWriter {
 public:
  BodyWriter(const LoopNest& nest, const PackLayout& layout, Precision precision)
      : nest_(nest), layout_(layout), lanes_(layout.lanes), precision_(precision) {}

  BodyText write() {
    std::string members = StrCat("  static constexpr int kLanes = ", lanes_, ";\n\n");
    members += nest_.has_totals ? reduction_members() : loop_members();
    return {std::move(parameters_), std::move(members)};
  }

 private:
  using Kind = Instruction::Kind;

  static constexpr const char* kForPass = "template <int kPass>\n  ";

  [[nodiscard]] const Instruction& at(int id) const { return nest_.instructions[id]; }

  // The text that `write` gives for each instruction that passes `test`.
  template <class Test, class Write>
  std::string for_each(Test test, Write write) const {
    std::string text;
    for (int id = 0; id < std::ssize(nest_.instructions); ++id) {
      if (std::invoke(test, at(id))) text += write(id);
    }
    return text;
  }

  std::string parameter(const BodyParameter& wanted) {
    const auto position = std::ranges::find(parameters_, wanted) - parameters_.begin();
    if (position == std::ssize(parameters_)) parameters_.push_back(wanted);
    return StrCat("p", position);
  }

  std::string size(const Dim& size, BodyParameter::Kind kind = BodyParameter::Kind::kSize) {
    return parameter({.kind = kind, .type = "int64_t", .size = size});
  }

  std::string quotient(const std::string& number, const Dim& divisor) {
    if (divisor == 1) return number;
    const std::string multiplier = size(divisor, BodyParameter::Kind::kMultiplier);
    return Substitute("divide_index($0, $1, $2)", number, multiplier,
                      size(divisor, BodyParameter::Kind::kShift));
  }

  std::string index(const Affine& index) {
    std::vector<std::string> terms;
    for (const auto& [id, stride] : index.strides) {
      terms.push_back(StrCat("i", id, stride == 1 ? "" : " * " + size(stride)));
    }
    if (index.start != 0) terms.push_back(size(index.start));
    return terms.empty() ? "0" : StrCat("(", absl::StrJoin(terms, " + "), ")");
  }

  std::string source_pointer(const Value* source) {
    return parameter({.kind = BodyParameter::Kind::kSource,
                      .type = StrCat("const ", storage_type_name(source->element()), "*"),
                      .source = source});
  }

  std::string result_pointer(int result, ElementType type) {
    return parameter({.kind = BodyParameter::Kind::kResult,
                      .type = StrCat(storage_type_name(type), "*"),
                      .result = result});
  }

  std::string element(const std::string& pointer, const Affine& offset) {
    return StrCat(pointer, " + ", index(offset));
  }

  static std::string staged_field(int records, const Affine& offset) {
    return StrCat("staged.r", records, ".own() + ", offset.start.constant());
  }

  std::string load_address(int id) {
    const Instruction& load = at(id);
    if (load.staged) return staged_field(*load.staged, load.index);
    if (layout_.staging && layout_.staging->takes(load)) return StrCat("row_v", id, " + reduced");
    return element(source_pointer(load.source), load.index);
  }

  std::string store_address(int id) {
    const Store& store = nest_.stores[id];
    if (store.staged) return staged_field(*store.staged, store.index);
    if (layout_.staging && !store.is_shared) return StrCat("row_s", id, " + reduced");
    return element(result_pointer(store.result, at(store.values[0]).type), store.index);
  }

  std::string test(const IndexTest& test) {
    return index(test.index) + (test.is_negative ? " < 0" : " >= 0");
  }

  // Defines `number % extent` as variable `id`, and returns the name of `number / extent`.
  std::string take_digit(std::string& text, int id, const std::string& number) {
    const Dim& extent = nest_.variables[id].extent;
    const std::string rest = quotient(number, extent);
    SubstituteAndAppend(&text, "    const int64_t q$0 = $1, i$0 = $2 - q$0 * $3;\n", id, rest,
                        number, size(extent));
    return StrCat("q", id);
  }

  // Defines the index variables from the flat indices `kept` and `reduced`.
  std::string coordinates() {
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

  [[nodiscard]] Dim lane_stride(const Affine& index) const {
    return lanes_ > 1 ? index.stride(nest_.lane_axis()) : 0;
  }

  [[nodiscard]] int load_width(int id) const {
    return lane_stride(at(id).index) != 0 ? lanes_ : at(id).width;
  }

  // An expression for the pack of a load.
  std::string load(int id) {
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
    return Substitute("($0 ? $1 : $2{})", absl::StrJoin(tests, " && "), pack,
                      pack_type(load.type, load_width(id)));
  }

  [[nodiscard]] int row_lanes() const { return nest_.is_last_axis_kept ? lanes_ : 1; }
  [[nodiscard]] const char* row_lane() const { return nest_.is_last_axis_kept ? "[lane]" : "[0]"; }

  [[nodiscard]] std::string value(int id) const {
    return at(id).is_shared ? StrCat("row.v", id, row_lane()) : StrCat("v", id);
  }

  // A store rounds to a 16-bit real itself, so a Cast to one need not do it first.
  [[nodiscard]] std::string unrounded(int id) const {
    const Instruction& cast = at(id);
    const bool only_rounds = cast.kind == Kind::kCompute && cast.node->as<Cast>() != nullptr &&
                             is_half(cast.type) &&
                             at(cast.operands[0]).type == ElementType::kFloat32;
    return value(only_rounds ? cast.operands[0] : id);
  }

  // The instruction whose total this one reads. A mean shares that of a variance of its operand.
  [[nodiscard]] int total_of(int id) const {
    const auto variance = std::ranges::find_if(nest_.instructions, [&](const Instruction& other) {
      return other.kind == Kind::kTotal && kind_of_total(other) == ReduceKind::kVariance &&
             other.operands == at(id).operands;
    });
    const bool shares =
        kind_of_total(at(id)) == ReduceKind::kMean && variance != nest_.instructions.end();
    return shares ? static_cast<int>(variance - nest_.instructions.begin()) : id;
  }

  [[nodiscard]] std::string total_result(int id) const {
    const ReduceKind kind = kind_of_total(at(id));
    const char* member = kind == ReduceKind::kVariance ? "variance(count)" : "value";
    return Substitute("totals.v$0[lane].$1", total_of(id),
                      kind == ReduceKind::kMean ? "mean(count)" : member);
  }

  [[nodiscard]] std::string compute(const Instruction& instruction) const {
    std::vector<std::string> operands;
    for (const int operand : instruction.operands) operands.push_back(value(operand));
    if (precision_ == Precision::kFast && has_approximation(*instruction.node)) {
      const char* function = scalar_function_name(instruction.node->as<Pointwise>()->kind);
      return StrCat("approximate::", function, "(", operands[0], ")");
    }
    return elementwise_expression(*instruction.node, operands);
  }

  std::string choose(const Instruction& choice) {
    std::string text;
    for (std::size_t i = 0; i < choice.tests.size(); ++i) {
      StrAppend(&text, test(choice.tests[i]), " ? ", value(choice.operands[i]), " : ");
    }
    return text + value(choice.operands.back());
  }

  // The value of an instruction at `lane`.
  std::string expression(int id) {
    const Instruction& instruction = at(id);
    const Dim stride = lane_stride(instruction.index);
    switch (instruction.kind) {
      case Kind::kZero:
        return "0";
      case Kind::kLiteral:
        return literal(instruction.node->as<Constant>()->value);
      case Kind::kIndex: {
        const std::string first = index(instruction.index);
        return stride == 0 ? first : StrCat(first, " + lane * ", size(stride));
      }
      case Kind::kLoad:
        return StrCat(pack_of(id), stride != 0 ? "[lane]" : StrCat("[", instruction.pick, "]"));
      case Kind::kCompute:
        return compute(instruction);
      case Kind::kChoose:
        return choose(instruction);
      case Kind::kTotal:
        return total_result(id);
    }
    internal_error("no such instruction");
  }

  static std::string over_lanes(int lanes, const std::string& statements) {
    return Substitute("#pragma unroll\n    for (int lane = 0; lane < $0; ++lane) {\n$1    }\n",
                      lanes, statements);
  }

  // Runs `statements` for each of `lanes`, and makes the stores that pass `wanted`.
  template <class Test>
  std::string with_stores(int lanes, std::string statements, Test wanted) {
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
                            unrounded(stored));
      }
      SubstituteAndAppend(&after, "    store_pack($0, s$1);\n", store_address(id), id);
    }
    return StrCat(before, over_lanes(lanes, statements), after);
  }

  // The totals that a pass adds to.
  template <class Write>
  std::string for_each_total(int pass, Write write) const {
    return for_each(
        [&](const Instruction& i) { return i.kind == Kind::kTotal && i.pass == pass + 1; },
        [&](int id) { return total_of(id) == id ? write(id) : ""; });
  }

  std::string visit(int pass) {
    std::string statements =
        for_each([&](const Instruction& i) { return !i.is_shared && i.pass <= pass; },
                 [&](int id) {
                   return Substitute("      const $0 v$1 = $2;\n", compute_type_name(at(id).type),
                                     id, expression(id));
                 });
    statements += for_each_total(pass, [&](int id) {
      return Substitute("      totals.v$0$1.add($2);\n", id, row_lane(), value(at(id).operands[0]));
    });
    return with_stores(lanes_, std::move(statements), [&](const Store& store) {
      return !store.is_shared && at(store.values[0]).pass == pass;
    });
  }

  std::string method(const std::string& prefix, const std::string& signature,
                     const std::string& text, const char* result = "void") {
    return StrCat("  ", prefix, "__device__ __forceinline__ ", result, " ", signature, " const {\n",
                  coordinates(), text, "  }\n\n");
  }

  // A struct with a pack for each load that `flag` marks.
  std::string packs_type(const std::string& name, bool Instruction::* flag) const {
    const auto field = [&](int id) {
      return Substitute("    $0 v$1;\n", pack_type(at(id).type, load_width(id)), id);
    };
    return StrCat("  struct ", name, " {\n", for_each(flag, field), "  };\n\n");
  }

  std::string fill_packs(bool Instruction::* flag) {
    return for_each(flag,
                    [&](int id) { return Substitute("    packs.v$0 = $1;\n", id, load(id)); });
  }

  std::string pack_of(int id) {
    if (at(id).is_early) return StrCat("loaded.v", id);
    return at(id).is_repeated ? StrCat("repeated.v", id) : load(id);
  }

  std::string loop_members() {
    const bool stages = !nest_.staged.empty();
    std::string text = packs_type("Loaded", &Instruction::is_early);
    if (stages) text += staging_members();
    text += method("", "load(int64_t kept, Loaded& packs)", fill_packs(&Instruction::is_early));
    const char* staged = stages ? ", Staged& staged" : "";
    return text +
           method("", StrCat("visit(int64_t kept, const Loaded& loaded", staged, ")"), visit(0));
  }

  std::string staging_members() {
    std::string fields;
    std::string reads;
    std::string writes;
    for (int id = 0; const StagedRecords& records : nest_.staged) {
      SubstituteAndAppend(&fields, "    WarpRecords<$0, $1> r$2;\n",
                          storage_type_name(records.type), records.fields, id);
      if (records.source != nullptr) {
        SubstituteAndAppend(&reads, "    staged.r$0.read($1, kept, count);\n", id++,
                            source_pointer(records.source));
      } else {
        SubstituteAndAppend(&writes, "    staged.r$0.write($1, kept, count);\n", id++,
                            result_pointer(records.result, records.type));
      }
    }
    std::string text = StrCat("  struct Staged {\n", fields, "  };\n\n");
    text += method("", "read_records(int64_t kept, int count, Staged& staged)", reads);
    return text + method("", "write_records(int64_t kept, int count, Staged& staged)", writes);
  }

  template <class Write>
  static std::string by_pass(int passes, Write write) {
    std::string text;
    for (int pass = 0; pass < passes; ++pass) {
      StrAppend(&text, "    if constexpr (kPass == ", pass, ") {\n", write(pass), "    }\n");
    }
    return text;
  }

  std::string settle(int pass) {
    return over_lanes(row_lanes(),
                      for_each([&](const Instruction& i) { return i.is_shared && i.pass == pass; },
                               [&](int id) {
                                 return StrCat("      ", value(id), " = ", expression(id), ";\n");
                               }));
  }

  [[nodiscard]] std::string reduction_types() const {
    const auto field = [&](const std::string& type, int id) {
      return Substitute("    $0 v$1[$2];\n", type, id, row_lanes());
    };
    std::string text = Substitute(
        "  static constexpr bool kColumns = $0;\n  static constexpr bool kRagged = $1;\n"
        "  static constexpr int kPasses = $2;\n  static constexpr int kPassesWithTotals = $3;\n"
        "  static constexpr int64_t reduced = 0;  // Where a method is for the whole row.\n\n"
        "  struct Totals {\n",
        nest_.is_last_axis_kept, layout_.ragged.has_value(), nest_.passes(),
        nest_.passes_with_totals());
    for (int pass = 0; pass < nest_.passes(); ++pass) {
      text += for_each_total(pass, [&](int id) { return field(total_type(at(id)), id); });
    }
    return StrCat(text, "  };\n\n  struct Row {\n",
                  for_each(&Instruction::is_shared,
                           [&](int id) { return field(compute_type_name(at(id).type), id); }),
                  "  };\n\n");
  }

  // What loads and visits a pack, with `prefix` before the names of its types.
  std::string pack_members(const char* prefix) {
    std::string text;
    for (const auto& [name, flag] :
         {std::pair("Loaded", &Instruction::is_early), {"Repeated", &Instruction::is_repeated}}) {
      const std::string type = StrCat(prefix, name);
      text += packs_type(type, flag);
      text += method("", StrCat("load(int64_t kept, int64_t reduced, ", type, "& packs)"),
                     fill_packs(flag));
    }
    return text + method(kForPass,
                         Substitute("visit(int64_t kept, int64_t reduced, const $0Loaded& loaded, "
                                    "const $0Repeated& repeated, const Row& row, Totals& totals)",
                                    prefix),
                         by_pass(nest_.passes(), [&](int pass) { return visit(pass); }));
  }

  // An edge of a ragged row is a pack of one lane.
  std::string edge_members() {
    if (!layout_.ragged) return "  struct EdgeLoaded {};\n\n";
    lanes_ = 1;
    const std::string text = pack_members("Edge");
    lanes_ = layout_.lanes;
    return text + method("", "row_start(int64_t kept)",
                         StrCat("    return ", index(*layout_.ragged), ";\n"), "int64_t");
  }

  // The thread's row in shared memory for each staged tensor, and what pairs the two.
  std::string staged_row_members() {
    std::string fields;
    const auto stage = [&](const std::string& tensor, const std::string& row) {
      SubstituteAndAppend(&fields, "  decltype($0) $1;\n", tensor, row);
      return Substitute("    use($0, $1);\n", tensor, row);
    };
    const std::string sources =
        for_each([&](const Instruction& i) { return layout_.staging->takes(i); },
                 [&](int id) { return stage(source_pointer(at(id).source), StrCat("row_v", id)); });
    std::string results;
    for (int id = 0; id < std::ssize(nest_.stores); ++id) {
      const Store& store = nest_.stores[id];
      if (store.is_shared) continue;
      results += stage(result_pointer(store.result, at(store.values[0]).type), StrCat("row_s", id));
    }
    constexpr const char* kMethod =
        "  template <class Use>\n  __device__ __forceinline__ void for_each_staged_$0(Use use) "
        "{\n$1  }\n\n";
    return StrCat(fields, "\n", Substitute(kMethod, "source", sources),
                  Substitute(kMethod, "result", results));
  }

  std::string prefetches() {
    const auto is_run = [&](const Instruction& i) {
      return nest_.is_row_the_lane_axis() && i.is_early && i.tests.empty() &&
             i.index.stride(nest_.lane_axis()) == 1;
    };
    return for_each(is_run, [&](int id) {
      return Substitute("    prefetch_run($0, count);\n",
                        element(source_pointer(at(id).source), at(id).index));
    });
  }

  std::string reduction_members() {
    const int passes = nest_.passes();
    std::string text = reduction_types();
    text += pack_members("");
    text += edge_members();
    if (layout_.staging) text += staged_row_members();
    text += method("", "prefetch(int64_t kept, int64_t reduced, int count)", prefetches());
    text += method(kForPass, "settle(int64_t kept, int64_t count, const Totals& totals, Row& row)",
                   by_pass(passes + 1, [&](int pass) { return settle(pass); }));
    text +=
        method("", "finish(int64_t kept, const Row& row)",
               with_stores(row_lanes(), "", [](const Store& store) { return store.is_shared; }));
    const std::string pairs = by_pass(passes, [&](int pass) {
      return over_lanes(row_lanes(), for_each_total(pass, [](int id) {
                          return Substitute("      use(a.v$0[lane], b.v$0[lane]);\n", id);
                        }));
    });
    return StrCat(text,
                  "  template <int kPass, class Use>\n  static __device__ __forceinline__ void ",
                  "pair_totals(Totals& a, const Totals& b, Use use) {\n", pairs, "  }\n");
  }

  const LoopNest& nest_;
  const PackLayout& layout_;
  int lanes_;  // Of the packs that are being written for.
  Precision precision_;
  std::vector<BodyParameter> parameters_;
};

}  // namespace

BodyText write_body(const LoopNest& nest, const PackLayout& layout, Precision precision) {
  return BodyWriter(nest, layout, precision).write();
}

}  // namespace fuseline::cuda
