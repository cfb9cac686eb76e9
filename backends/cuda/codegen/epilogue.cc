#include "backends/cuda/codegen/epilogue.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/codegen/emitter.h"
#include "backends/cuda/codegen/expression.h"
#include "ops/fused/loop_body.h"

namespace fuseline::cuda {
namespace {

constexpr const char* kSamplesSymbol = "samples";
constexpr const char* kChannelsSymbol = "channels";
constexpr const char* kAreaSymbol = "area";

void add_sums_and_bias(Graph& graph, ElementType type) {
  const Dim channels = Dim::symbol(kChannelsSymbol);
  graph.add_input("sums",
                  {type, {Dim::symbol(kSamplesSymbol), channels, Dim::symbol(kAreaSymbol)}});
  graph.add_input("bias", {type, {channels, 1}});
}

std::unique_ptr<const Graph> epilogue_loop(ElementType type, bool adds_bias, bool relu) {
  auto body = std::make_shared<Graph>();
  add_sums_and_bias(*body, type);
  Builder builder(*body);
  Value* result = body->inputs()[0];
  if (adds_bias) result = builder.add(result, body->inputs()[1]);
  if (relu) result = builder.pointwise(PointwiseKind::kRelu, {result});
  body->add_output("out", result);

  auto graph = std::make_unique<Graph>();
  add_sums_and_bias(*graph, type);
  graph->add_output("out", graph->add(Fusion{kLoopFusion, body}, graph->inputs())->result());
  return graph;
}

}  // namespace

std::string declare_epilogue(const LibraryCall& call, Precision precision) {
  const auto leaves = [&](const Value* value) -> std::optional<std::string> {
    if (value == call.anchor->result()) return "sum";
    return value->producer() == nullptr ? std::optional("widen(bias[channel])") : std::nullopt;
  };
  return absl::Substitute(
      "__device__ Compute<$0> finish_sum(Compute<$0> sum, const $0* bias, int64_t channel) "
      "{\n$1}\n",
      storage_type_name(call.result->element()), emit_function(call.result, leaves, precision));
}

EpiloguePass::EpiloguePass(const LibraryCall& call, bool adds_bias, const LoweringContext& context)
    : graph_(epilogue_loop(call.result->element(), adds_bias, call.relu)),
      program_(*graph_, context) {}

KernelLaunch EpiloguePass::launch(Location sums, const Extents& shape, Location bias) const {
  const Sizes sizes = {{kSamplesSymbol, shape.at(0)},
                       {kChannelsSymbol, shape.at(1)},
                       {kAreaSymbol, element_count(std::span(shape).subspan(2))}};
  const Frame in_place = {.inputs = {sums, bias}, .outputs = {sums}};
  return std::get<KernelLaunch>(program_.steps_in(in_place, sizes).at(0).action);
}

}  // namespace fuseline::cuda
