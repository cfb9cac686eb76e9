// Each method spells out all that it might need, and leaves it to the compiler to drop the rest.
#include "backends/cuda/codegen/body_text.h"

#include <functional>

#include "absl/strings/substitute.h"
#include "backends/cuda/codegen/element_text.h"
#include "backends/cuda/codegen/expression.h"

namespace fuseline::cuda {
namespace {

using absl::StrAppend;
using absl::StrCat;
using absl::Substitute;
using absl::SubstituteAndAppend;

class BodyWriter {
 public:
  BodyWriter(const LoopNest& nest, const PackLayout& layout, Precision precision)
      : nest_(nest),
        layout_(layout),
        pack_(nest, layout, layout.lanes, precision, parameters_),
        edge_(nest, layout, 1, precision, parameters_) {}

  BodyText write() {
    std::string members = StrCat("  static constexpr int kLanes = ", layout_.lanes, ";\n\n");
    members += nest_.has_accumulators ? reduction_members() : loop_members();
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

  // The accumulators that a pass adds to.
  template <class Write>
  std::string for_each_accumulator(int pass, Write write) const {
    return for_each(
        [&](const Instruction& i) { return i.kind == Kind::kAccumulator && i.pass == pass + 1; },
        [&](int id) { return pack_.accumulator_of(id) == id ? write(id) : ""; });
  }

  std::string visit(ElementWriter& writer, int pass) const {
    std::string statements =
        for_each([&](const Instruction& i) { return !i.is_shared && i.pass <= pass; },
                 [&](int id) {
                   return Substitute("      const $0 v$1 = $2;\n", compute_type_name(at(id).type),
                                     id, writer.expression(id));
                 });
    statements += for_each_accumulator(pass, [&](int id) {
      return Substitute("      accumulators.v$0$1.add($2);\n", id, writer.row_lane(),
                        writer.value(at(id).operands[0]));
    });
    return writer.with_stores(writer.lanes(), std::move(statements), [&](const Store& store) {
      return !store.is_shared && at(store.values[0]).pass == pass;
    });
  }

  std::string method(const std::string& prefix, const std::string& signature,
                     const std::string& text, const char* result = "void") {
    return StrCat("  ", prefix, "__device__ __forceinline__ ", result, " ", signature, " const {\n",
                  pack_.coordinates(), text, "  }\n\n");
  }

  // A struct with a pack for each load that `flag` marks.
  std::string packs_type(const ElementWriter& writer, const std::string& name,
                         bool Instruction::* flag) const {
    const auto field = [&](int id) {
      return Substitute("    $0 v$1;\n", writer.loaded_type(id), id);
    };
    return StrCat("  struct ", name, " {\n", for_each(flag, field), "  };\n\n");
  }

  std::string fill_packs(ElementWriter& writer, bool Instruction::* flag) const {
    return for_each(
        flag, [&](int id) { return Substitute("    packs.v$0 = $1;\n", id, writer.load(id)); });
  }

  std::string loop_members() {
    const bool stages = !nest_.staged.empty();
    std::string text = packs_type(pack_, "Loaded", &Instruction::is_early);
    if (stages) text += staging_members();
    text +=
        method("", "load(int64_t kept, Loaded& packs)", fill_packs(pack_, &Instruction::is_early));
    const char* staged = stages ? ", Staged& staged" : "";
    return text + method("", StrCat("visit(int64_t kept, const Loaded& loaded", staged, ")"),
                         visit(pack_, 0));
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
                            pack_.source_pointer(records.source));
      } else {
        SubstituteAndAppend(&writes, "    staged.r$0.write($1, kept, count);\n", id++,
                            pack_.result_pointer(records.result, records.type));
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
    return over_lanes(pack_.row_lanes(),
                      for_each([&](const Instruction& i) { return i.is_shared && i.pass == pass; },
                               [&](int id) {
                                 return StrCat("      ", pack_.value(id), " = ",
                                               pack_.expression(id), ";\n");
                               }));
  }

  [[nodiscard]] std::string reduction_types() const {
    const auto field = [&](const std::string& type, int id) {
      return Substitute("    $0 v$1[$2];\n", type, id, pack_.row_lanes());
    };
    std::string text = Substitute(
        "  static constexpr bool kColumns = $0;\n  static constexpr bool kRagged = $1;\n"
        "  static constexpr int kPasses = $2;\n  static constexpr int kPassesWithAccumulators = "
        "$3;\n"
        "  static constexpr int64_t reduced = 0;  // Where a method is for the whole row.\n\n"
        "  struct Accumulators {\n",
        nest_.is_last_axis_kept, layout_.ragged.has_value(), nest_.passes(),
        nest_.passes_with_accumulators());
    for (int pass = 0; pass < nest_.passes(); ++pass) {
      text +=
          for_each_accumulator(pass, [&](int id) { return field(accumulator_type(at(id)), id); });
    }
    return StrCat(text, "  };\n\n  struct Row {\n",
                  for_each(&Instruction::is_shared,
                           [&](int id) { return field(compute_type_name(at(id).type), id); }),
                  "  };\n\n");
  }

  // What loads and visits a pack, with `prefix` before the names of its types.
  std::string pack_members(ElementWriter& writer, const char* prefix) {
    std::string text;
    for (const auto& [name, flag] :
         {std::pair("Loaded", &Instruction::is_early), {"Repeated", &Instruction::is_repeated}}) {
      const std::string type = StrCat(prefix, name);
      text += packs_type(writer, type, flag);
      text += method("", StrCat("load(int64_t kept, int64_t reduced, ", type, "& packs)"),
                     fill_packs(writer, flag));
    }
    return text +
           method(
               kForPass,
               Substitute("visit(int64_t kept, int64_t reduced, const $0Loaded& loaded, "
                          "const $0Repeated& repeated, const Row& row, Accumulators& accumulators)",
                          prefix),
               by_pass(nest_.passes(), [&](int pass) { return visit(writer, pass); }));
  }

  std::string edge_members() {
    if (!layout_.ragged) return "  struct EdgeLoaded {};\n\n";
    const std::string text = pack_members(edge_, "Edge");
    return text + method("", "row_start(int64_t kept)",
                         StrCat("    return ", pack_.index(*layout_.ragged), ";\n"), "int64_t");
  }

  // The thread's row in shared memory for each staged tensor, and what pairs the two.
  std::string staged_row_members() {
    std::string fields;
    const auto stage = [&](const std::string& tensor, const std::string& row) {
      SubstituteAndAppend(&fields, "  decltype($0) $1;\n", tensor, row);
      return Substitute("    use($0, $1);\n", tensor, row);
    };
    const std::string sources = for_each(
        [&](const Instruction& i) { return layout_.staging->takes(i); },
        [&](int id) { return stage(pack_.source_pointer(at(id).source), StrCat("row_v", id)); });
    std::string results;
    for (int id = 0; id < std::ssize(nest_.stores); ++id) {
      const Store& store = nest_.stores[id];
      if (store.is_shared) continue;
      results +=
          stage(pack_.result_pointer(store.result, at(store.values[0]).type), StrCat("row_s", id));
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
                        pack_.element(pack_.source_pointer(at(id).source), at(id).index));
    });
  }

  std::string reduction_members() {
    const int passes = nest_.passes();
    std::string text = reduction_types();
    text += pack_members(pack_, "");
    text += edge_members();
    if (layout_.staging) text += staged_row_members();
    text += method("", "prefetch(int64_t kept, int64_t reduced, int count)", prefetches());
    text += method(
        kForPass, "settle(int64_t kept, int64_t count, const Accumulators& accumulators, Row& row)",
        by_pass(passes + 1, [&](int pass) { return settle(pass); }));
    text += method("", "finish(int64_t kept, const Row& row)",
                   pack_.with_stores(pack_.row_lanes(), "",
                                     [](const Store& store) { return store.is_shared; }));
    const std::string pairs = by_pass(passes, [&](int pass) {
      return over_lanes(pack_.row_lanes(), for_each_accumulator(pass, [](int id) {
                          return Substitute("      use(a.v$0[lane], b.v$0[lane]);\n", id);
                        }));
    });
    return StrCat(
        text, "  template <int kPass, class Use>\n  static __device__ __forceinline__ void ",
        "pair_accumulators(Accumulators& a, const Accumulators& b, Use use) {\n", pairs, "  }\n");
  }

  const LoopNest& nest_;
  const PackLayout& layout_;
  std::vector<BodyParameter> parameters_;
  ElementWriter pack_;
  ElementWriter edge_;  // An edge of a ragged row is a pack of one lane.
};

}  // namespace

BodyText write_body(const LoopNest& nest, const PackLayout& layout, Precision precision) {
  return BodyWriter(nest, layout, precision).write();
}

}  // namespace fuseline::cuda
