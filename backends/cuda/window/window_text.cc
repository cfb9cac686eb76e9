#include "backends/cuda/window/window_text.h"

#include <algorithm>

#include "absl/strings/substitute.h"
#include "backends/cuda/codegen/emitter.h"
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/simple/simple_kernel.h"
#include "ops/pointwise.h"

namespace fuseline::cuda {
namespace {

constexpr const char* kWindowEpilogueSource = R"(struct Tensors {
  Result* result;
$0};
struct ChannelOperands {
$1  __device__ __forceinline__ void load(const Tensors& t, int at) {$2 }
};
struct ElementOperands {
$3  __device__ __forceinline__ void load(const Tensors& t, int64_t at) {$4 }
  static __device__ __forceinline__ void prefetch(const Tensors& t, int64_t at) {$5 }
};
__device__ __forceinline__ Compute<Result> finish(float sum, const ChannelOperands& channels,
                                                  const ElementOperands& elements, int i) {
$6}
)";

// The members of a struct of operands, and the statements that load them.
struct OperandsText {
  std::string members;
  std::string loads;
};

}  // namespace

std::string declare_windows(const Node& node, const std::vector<Window>& windows) {
  std::string rows;
  for (const Window& w : windows) {
    absl::StrAppend(&rows, "{", w.size, ", ", w.stride, ", ", w.dilation, ", ", w.pad_before,
                    "}, ");
  }
  return absl::StrCat(declare_type("Element", node.result()->element()),
                      "constexpr int kRank = ", windows.size(),
                      ";\nconstexpr Window window(int axis) {\n  constexpr Window kAll[] = {", rows,
                      "};\n  return kAll[axis];\n}\n");
}

std::string declare_window_epilogue(const Graph& body, int width, Precision precision) {
  const WindowBody parts(body);
  std::string pointers;
  std::string prefetches;
  OperandsText channels;
  OperandsText elements;
  std::vector<std::string> reads(body.inputs().size());
  for (const Value* input : body.inputs()) {
    const std::string name = absl::StrCat("in", input->index());
    const char* type = storage_type_name(input->element());
    absl::SubstituteAndAppend(&pointers, "  const $0* $1;\n", type, name);
    const auto is_in_epilogue = [](const Node* user) { return is_elementwise(*user); };
    if (std::ranges::none_of(input->users(), is_in_epilogue)) continue;
    const std::optional<Spread> spread = spread_over(input, parts.result);
    const bool is_single = spread == Spread::kAll;
    const bool is_whole = spread == Spread::kEachElement;
    OperandsText& text = is_whole ? elements : channels;
    absl::SubstituteAndAppend(&text.members, "  Run<$0, $1> $2;\n", type, is_single ? 1 : width,
                              name);
    absl::SubstituteAndAppend(&text.loads, " $0.load(t.$0$1);", name, is_single ? "" : " + at");
    if (is_whole) absl::SubstituteAndAppend(&prefetches, " ptx::prefetch_line(t.$0 + at);", name);
    reads[input->index()] =
        absl::StrCat(is_whole ? "elements." : "channels.", name, is_single ? "[0]" : "[i]");
  }
  const auto leaves = [&](const Value* value) -> std::optional<std::string> {
    if (value == parts.sums) return "sum";
    return value->producer() == nullptr ? std::optional(reads[value->index()]) : std::nullopt;
  };
  const Value* last = only_rounds(parts.result->producer()) ? parts.result->source() : parts.result;
  return declare_type("Result", parts.result->element()) + declare_number("kWidth", width) +
         absl::Substitute(kWindowEpilogueSource, pointers, channels.members, channels.loads,
                          elements.members, elements.loads, prefetches,
                          emit_function(last, leaves, precision));
}

Locations window_tensors(const NodePlanner& planner) {
  Locations tensors = {planner.result(0)};
  for (int i = 0; i < std::ssize(planner.node.operands()); ++i) {
    tensors.push_back(planner.operand(i));
  }
  return tensors;
}

}  // namespace fuseline::cuda
