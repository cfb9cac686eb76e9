#include "backends/cpu/program.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "absl/strings/str_join.h"
#include "graph/interrupt.h"
#include "ops/source.h"

namespace fuseline::cpu {
namespace {

// Tensors of the types of `values`, over the memory at `locations`.
std::vector<Tensor> borrowed_tensors(const Values& values, const Sizes& sizes, const Bases& bases,
                                     std::span<const Location> locations) {
  std::vector<Tensor> tensors;
  for (std::size_t i = 0; i < values.size(); ++i) {
    tensors.push_back(Tensor::borrow(values[i]->element(), evaluate(values[i]->shape(), sizes),
                                     bases[locations[i]]));
  }
  return tensors;
}

Step reference_step(const Node& node, const Sizes& sizes) {
  return {.action = "reference", .run = [&node, sizes](const Frame& frame) {
            node.op().evaluate(
                {borrowed_tensors(node.operands(), sizes, frame.bases, frame.operands),
                 borrowed_tensors(node.results(), sizes, frame.bases, frame.results), sizes});
          }};
}

bool writes_nothing(const Node& node, const Sizes& sizes) {
  return std::ranges::all_of(node.results(), [&](const Value* result) {
    return element_count(evaluate(result->shape(), sizes)) == 0;
  });
}

std::vector<bool> inputs_that_need_alignment(const Plan& plan, std::size_t inputs) {
  std::vector<bool> needs(inputs);
  for (const Plan::Entry& entry : plan.entries) {
    for (int i = 0; i < std::ssize(entry.operands); ++i) {
      const Location& operand = entry.operands[i];
      if (operand.space == Space::kInput &&
          std::ranges::count(entry.step.unaligned_operands, i) == 0) {
        needs[operand.index] = true;
      }
    }
  }
  return needs;
}

// Tells an observer, if there is one, of a step's end even when the step throws.
class ObservedStep {
 public:
  ObservedStep(StepObserver* observer, const Node* node) : observer_(observer) {
    if (observer_ != nullptr) observer_->begin(node);
  }
  ObservedStep(const ObservedStep&) = delete;
  ObservedStep& operator=(const ObservedStep&) = delete;
  ~ObservedStep() {
    if (observer_ != nullptr) observer_->end();
  }

 private:
  StepObserver* observer_;
};

}  // namespace

std::string Plan::actions() const {
  std::vector<std::string> actions;
  for (const Entry& entry : entries) {
    if (std::ranges::count(actions, entry.step.action) == 0) actions.push_back(entry.step.action);
  }
  return actions.empty() ? "copy" : absl::StrJoin(actions, " + ");
}

std::int64_t Plan::held_bytes() const {
  constexpr std::int64_t kBytesPerEntry = 2 << 10;
  std::int64_t bytes = kBytesPerEntry;
  for (const Entry& entry : entries) bytes += kBytesPerEntry + entry.step.held_bytes;
  return bytes;
}

void Plan::run(std::byte* const* inputs, std::byte* const* outputs, std::byte* arena,
               StepObserver* observer) const {
  const Bases bases = {{inputs, outputs, constants.data(), &arena}};
  for (const Entry& entry : entries) {
    poll_interrupt();
    const ObservedStep observed(observer, entry.node);
    entry.step.run({bases, entry.operands, entry.results, arena + entry.scratch_offset});
  }
  for (const MemoryCopy& copy : final_copies) {
    const ObservedStep observed(observer, nullptr);
    std::memcpy(bases[copy.to], bases[copy.from], copy.bytes);
  }
}

Program::Program(std::shared_ptr<const Graph> graph) : graph_(std::move(graph)) {
  for (const Node* node : graph_->nodes()) {
    if (!is_free(*node)) lowerings_.emplace_back(node, lower(*node));
  }
}

Plan Program::plan(const Sizes& sizes, int threads) const {
  Plan plan;
  std::unordered_map<const Node*, std::int64_t> scratch_bytes;
  for (const auto& [node, lowering] : lowerings_) {
    if (writes_nothing(*node, sizes)) continue;
    Step step = lowering ? lowering(sizes, threads) : Step();
    if (!step.run) step = reference_step(*node, sizes);
    scratch_bytes[node] = step.scratch_bytes;
    plan.entries.push_back({node, std::move(step)});
  }

  const auto locate = [&](const Value& constant) {
    plan.constants.push_back(static_cast<std::byte*>(constant_of(&constant)->data()));
    return Location{Space::kConstant, static_cast<int>(plan.constants.size()) - 1};
  };
  MemoryPlan memory =
      plan_memory(*graph_, sizes, locate, [&](const Node& node) { return scratch_bytes[&node]; });
  for (Plan::Entry& entry : plan.entries) {
    for (const Value* value : entry.node->operands()) {
      entry.operands.push_back(memory.values[value]);
    }
    for (const Value* value : entry.node->results()) entry.results.push_back(memory.values[value]);
    entry.scratch_offset = memory.scratch[entry.node].offset;
  }
  plan.final_copies = std::move(memory.final_copies);
  plan.slices = std::move(memory.slices);
  plan.arena_bytes = memory.arena_bytes;
  plan.needs_alignment = inputs_that_need_alignment(plan, graph_->inputs().size());
  return plan;
}

}  // namespace fuseline::cpu
