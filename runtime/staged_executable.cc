#include "runtime/staged_executable.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "absl/strings/str_join.h"
#include "backends/device.h"
#include "graph/host_tensor.h"
#include "graph/interpret.h"

namespace fuseline {
namespace {

// One that overflows does not hold.
bool holds(const Dim& assumption, const Sizes& sizes) {
  try {
    return assumption.evaluate(sizes) >= 0;
  } catch (const Error&) {
    return false;
  }
}

// In a real, as it may pass 64 bits.
double bytes_of(const Value* value, const Sizes& sizes) {
  double bytes = size_of(value->element());
  for (const std::int64_t extent : evaluate(value->shape(), sizes)) {
    bytes *= static_cast<double>(extent);
  }
  return bytes;
}

}  // namespace

CompiledGraph StagedExecutable::compile(const Graph& graph, const EngineOptions& options) {
  std::unique_ptr<StagedExecutable> stages(
      new StagedExecutable(cut_at_computed_sizes(graph), graph, options));
  CompiledGraph compiled = {stages->whole_, stages->weights_};
  for (const Stage& stage : stages->stages_) {
    std::ranges::copy(stage.compiled.remarks, std::back_inserter(compiled.remarks));
  }
  compiled.executable = std::move(stages);
  return compiled;
}

StagedExecutable::StagedExecutable(Cut cut, const Graph& graph, const EngineOptions& options)
    : formulas_(std::move(cut.formulas)),
      device_(options.device()),
      memory_limit_(options.backend.memory_limit),
      deferred_error_(options.backend.deferred_error) {
  for (GraphPart& part : cut.stages) {
    stages_.push_back(
        {compile_graph(std::move(part.graph), options), part.inputs, part.outputs, part.sizes});
    data_symbols_.insert(part.sizes.begin(), part.sizes.end());
    std::ranges::copy(stages_.back().compiled.weights, std::back_inserter(weights_));
  }

  // The weights get the slots between the inputs and the values.
  const auto inputs = static_cast<int>(graph.inputs().size());
  given_ = inputs + static_cast<int>(weights_.size());
  slots_ = cut.slots + given_ - inputs;
  for (int weight = inputs; Stage& stage : stages_) {
    for (std::vector<int>* slots : {&stage.inputs, &stage.outputs}) {
      for (int& slot : *slots) slot += slot < inputs ? 0 : given_ - inputs;
    }
    while (stage.inputs.size() < stage.compiled.graph->inputs().size()) {
      stage.inputs.push_back(weight++);
    }
  }
  std::set<int> read_later;
  for (Stage& stage : std::views::reverse(stages_)) {
    for (const int slot : stage.inputs) {
      if (slot >= given_ && read_later.insert(slot).second) stage.last_read.push_back(slot);
    }
  }
  join_stages(graph);
  assign_assumptions();
}

void StagedExecutable::join_stages(const Graph& original) {
  Values slots;
  for (const Value* input : original.inputs()) {
    slots.push_back(whole_->add_input(original.input_names()[input->index()], input->type()));
  }
  for (const Tensor& weight : weights_) {
    slots.push_back(whole_->add_weight(absl::StrCat("weight#", slots.size()), type_of(weight)));
  }
  slots.resize(slots_);
  for (const GraphPart& formula : formulas_) {
    whole_->add_computed_size(formula.sizes[0], whole_->inline_graph(formula.graph, {})[0]);
  }
  Values outputs;
  for (Stage& stage : stages_) {
    Values arguments;
    for (const int slot : stage.inputs) arguments.push_back(slots[slot]);
    stage.first_node = whole_->nodes().size();
    outputs = whole_->inline_graph(*stage.compiled.graph, arguments);
    auto output = outputs.begin();
    for (const int slot : stage.outputs) slots[slot] = *output++;
    for (const std::string& symbol : stage.sizes) whole_->add_computed_size(symbol, *output++);
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    whole_->add_output(original.output_names()[i], outputs[i]);
  }
  for (const Dim& size : original.assumptions()) whole_->assume_nonnegative(size);
}

void StagedExecutable::assign_assumptions() {
  std::map<std::string, Stage*> stage_of;
  for (Stage& stage : stages_) {
    for (const std::string& symbol : stage.sizes) stage_of[symbol] = &stage;
  }
  for (const Dim& assumption : whole_->assumptions()) {
    Stage* last = nullptr;
    for (const std::string& symbol : assumption.symbols()) {
      if (stage_of.contains(symbol)) last = std::max(last, stage_of.at(symbol), std::less());
    }
    (last != nullptr ? last->assumptions : assumptions_).push_back(assumption);
  }
}

bool StagedExecutable::bind(Sizes& sizes) const {
  for (const GraphPart& formula : formulas_) {
    const std::int64_t size = integer_at(interpret(formula.graph, {}, sizes)[0], 0);
    if (size < 0) return false;
    sizes[formula.sizes[0]] = size;
  }
  return std::ranges::all_of(assumptions_, [&](const Dim& size) { return holds(size, sizes); });
}

bool StagedExecutable::run_until_sizes_are_known(Progress& progress, SizeFacts& facts) const {
  auto& [tensors, sizes, stream, random_key] = progress;
  try {
    if (stream) synchronize(device_, *stream);
  } catch (const Error& error) {
    throw Error(error.code(), absl::StrCat("the model has sizes that its data decides, and ",
                                           "a call waits for them: ", error.what()));
  }
  tensors.resize(slots_);
  for (const Stage& stage : std::span(stages_).first(stages_.size() - 1)) {
    std::vector<Tensor> outputs;
    for (const Value* output : stage.compiled.graph->outputs()) {
      const bool is_size = outputs.size() >= stage.outputs.size();
      outputs.push_back(pool_->take(output->element(), evaluate(output->shape(), sizes),
                                    is_size ? DeviceId() : device_));
    }
    auto output = outputs.begin();
    for (const int slot : stage.outputs) tensors[slot] = *output++;
    run_stage(stage, {.sizes = sizes,
                      .inputs = tensors,
                      .outputs = outputs,
                      .stream = stream,
                      .random_key = random_key});
    for (const std::string& symbol : stage.sizes) sizes[symbol] = integer_at(*output++, 0);
    for (const int slot : stage.last_read) tensors[slot] = {};
    if (!covers(stage, sizes, facts)) return false;
    require_room((&stage)[1], sizes, held_bytes(tensors));
  }
  return true;
}

// Assumptions mean nothing while a symbol is negative.
bool StagedExecutable::covers(const Stage& stage, const Sizes& sizes, SizeFacts& facts) const {
  std::set<std::string> uncovered;
  for (const std::string& symbol : stage.sizes) {
    if (sizes.at(symbol) < 0) uncovered.insert(symbol);
  }
  const bool has_negative = !uncovered.empty();
  for (const Dim& assumption : stage.assumptions) {
    if (!has_negative && !holds(assumption, sizes)) uncovered.merge(assumption.symbols());
  }
  for (const std::string& symbol : uncovered) {
    if (data_symbols_.contains(symbol)) facts.learn(symbol, sizes.at(symbol));
  }
  return uncovered.empty();
}

// A caller cannot foresee an output whose size the data decides, so it counts toward the limit.
void StagedExecutable::require_room(const Stage& stage, const Sizes& sizes,
                                    std::int64_t held) const {
  const auto refuse = [&](const auto&... why) {
    std::vector<std::string> given;
    for (const auto& [symbol, size] : sizes) {
      if (data_symbols_.contains(symbol)) given.push_back(absl::StrCat(symbol, " = ", size));
    }
    exhausted("the data gives the sizes ", absl::StrJoin(given, ", "), ", for which ", why...);
  };
  const Graph& graph = *stage.compiled.graph;
  // No machine has a tebibyte for one tensor, and only a large size can ask for that much.
  constexpr double kAbsurdBytes = 0x1p40;
  constexpr std::int64_t kLargeSize = 1 << 16;
  if (std::ranges::any_of(std::views::values(sizes), [](auto size) { return size > kLargeSize; })) {
    for (const Node* node : graph.nodes()) {
      for (const Value* result : node->results()) {
        const double bytes = bytes_of(result, sizes);
        if (bytes > kAbsurdBytes) refuse("'", node->name(), "' would take ", bytes, " bytes");
      }
    }
  }
  if (memory_limit_ == 0) return;
  auto needed = static_cast<double>(held);
  for (const Value* output : graph.outputs()) {
    const auto follows_data = [&](const std::string& name) { return data_symbols_.contains(name); };
    if (std::ranges::any_of(output->type().bytes().symbols(), follows_data)) {
      needed += bytes_of(output, sizes);
    }
  }
  if (needed > static_cast<double>(memory_limit_)) {
    refuse("the call needs at least ", static_cast<std::int64_t>(needed),
           " bytes, but the memory limit is ", memory_limit_, " bytes");
  }
}

std::int64_t StagedExecutable::held_bytes(std::span<const Tensor> tensors) const {
  std::int64_t bytes = 0;
  for (const Tensor& tensor : tensors.subspan(given_)) bytes += tensor.size_bytes();
  return bytes;
}

// The call's inputs are all slots.
void StagedExecutable::run_stage(const Stage& stage, const Call& call) const {
  std::vector<Tensor> inputs;
  inputs.reserve(stage.inputs.size());
  for (const int slot : stage.inputs) inputs.push_back(call.inputs[slot]);
  Call own = call;
  own.inputs = inputs;
  own.held_bytes = held_bytes(call.inputs);
  try {
    run_call(*stage.compiled.executable, device_.type, own);
    if (!waits() || !call.stream) return;
    synchronize(device_, *call.stream);
    deferred_error_->report();
  } catch (...) {
    pool_->distrust();
    throw;
  }
}

void StagedExecutable::run(const Call& call) { run_stage(stages_.back(), call); }

PlanSummary StagedExecutable::describe(const Sizes& sizes) const {
  PlanSummary whole;
  for (const Stage& stage : stages_) {
    std::unordered_map<const Node*, const Node*> joined;
    for (std::size_t at = stage.first_node; const Node* node : stage.compiled.graph->nodes()) {
      joined[node] = whole_->nodes()[at++];
    }
    // The nodes of a region are shared.
    const auto in_whole = [&](const Node* node) {
      return joined.try_emplace(node, node).first->second;
    };
    PlanSummary plan = stage.compiled.executable->describe(sizes);
    for (PlanSummary::Step& step : plan.steps) {
      step.node = in_whole(step.node);
      whole.steps.push_back(std::move(step));
    }
    if (!stage.sizes.empty()) {
      whole.steps.push_back(
          {nullptr, "read sizes", absl::StrJoin(stage.sizes, ", "), Device::kCpu});
    }
    for (ArenaSlice& slice : plan.slices) {
      slice.owner = in_whole(slice.owner);
      slice.first += static_cast<int>(stage.first_node);
      slice.last += static_cast<int>(stage.first_node);
      whole.slices.push_back(slice);
    }
    whole.workspace_bytes = std::max(whole.workspace_bytes, plan.workspace_bytes);
  }
  return whole;
}

}  // namespace fuseline
