#include "backends/cuda/program.h"

#include <algorithm>
#include <string_view>
#include <unordered_set>

#include "backends/cuda/dispatch.h"
#include "ops/source.h"

namespace fuseline::cuda {
namespace {

// The positions of those of `values` that lie in one input or output.
std::vector<int> positions_in(const Values& values, const Plan& plan, Space space, int index) {
  std::vector<int> positions;
  for (int i = 0; i < std::ssize(values); ++i) {
    const Location& location = plan.memory.values.at(values[i]);
    if (location.space == space && location.index == index) positions.push_back(i);
  }
  return positions;
}

void move_into(const Frame& frame, Location& location) {
  if (location.space == Space::kInput) {
    location = frame.inputs.at(location.index) + location.offset;
  } else if (location.space == Space::kOutput) {
    location = frame.outputs.at(location.index) + location.offset;
  } else if (location.space == Space::kArena) {
    location = frame.arena + location.offset;
  }
}

class GraphLowering final : public Lowering {
 public:
  GraphLowering(std::shared_ptr<const Graph> graph, const LoweringContext& context)
      : graph_(std::move(graph)), program_(*graph_, context) {}

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    return program_.kernels();
  }
  void load_libraries() const override { program_.load_libraries(); }
  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    return program_.arena_bytes(sizes);
  }
  void plan(const NodePlanner& planner) const override {
    for (Step& step : program_.steps_in(Frame::of(planner), planner.sizes)) {
      planner.add(std::move(step.action));
    }
  }

 private:
  std::shared_ptr<const Graph> graph_;
  Program program_;
};

}  // namespace

Frame Frame::of(const NodePlanner& planner) {
  const MemoryPlan& memory = planner.plan.memory;
  Frame frame;
  for (const Value* value : planner.node.operands())
    frame.inputs.push_back(memory.values.at(value));
  for (const Value* value : planner.node.results())
    frame.outputs.push_back(memory.values.at(value));
  if (memory.scratch.contains(&planner.node)) frame.arena = planner.scratch();
  return frame;
}

Program::Program(const Graph& graph, const LoweringContext& context) : graph_(graph) {
  for (const Node* node : graph.nodes()) {
    if (const auto* constant = node->as<Constant>()) {
      constants_[node->result()] = context.add_constant(constant->value);
    } else if (!is_free(*node)) {
      try {
        lowerings_[node] = lower(*node, context);
      } catch (const Error& error) {
        throw Error(error.code(), absl::StrCat("node '", node->name(), "': ", error.what()));
      }
    }
  }
}

std::vector<std::shared_ptr<const Kernel>> Program::kernels() const {
  std::vector<std::shared_ptr<const Kernel>> distinct;
  std::unordered_set<std::string_view> sources;
  for (const Node* node : graph_.nodes()) {
    if (!lowerings_.contains(node)) continue;
    for (const auto& kernel : lowerings_.at(node)->kernels()) {
      if (sources.insert(kernel->source).second) distinct.push_back(kernel);
    }
  }
  return distinct;
}

void Program::load_libraries() const {
  for (const auto& [node, lowering] : lowerings_) lowering->load_libraries();
}

bool Program::has_work(const Node& node, const Sizes& sizes) const {
  return lowerings_.contains(&node) && std::ranges::any_of(node.results(), [&](const Value* value) {
           return value->type().bytes().evaluate(sizes) > 0;
         });
}

MemoryPlan Program::memory_plan(const Sizes& sizes) const {
  return plan_memory(
      graph_, sizes, [&](const Value& value) { return constants_.at(&value); },
      [&](const Node& node) {
        return has_work(node, sizes) ? lowerings_.at(&node)->scratch_bytes(sizes) : 0;
      });
}

Plan Program::plan_in(MemoryPlan memory, const Sizes& sizes) const {
  Plan plan = {.memory = std::move(memory)};
  for (const Node* node : graph_.nodes()) {
    if (has_work(*node, sizes)) lowerings_.at(node)->plan({*node, sizes, plan});
  }
  for (const MemoryCopy& copy : plan.memory.final_copies) plan.steps.push_back({nullptr, copy});
  return plan;
}

Plan Program::plan(const Sizes& sizes) const { return plan_in(memory_plan(sizes), sizes); }

std::int64_t Program::arena_bytes(const Sizes& sizes) const {
  return memory_plan(sizes).arena_bytes;
}

std::vector<Step> Program::steps_in(const Frame& frame, const Sizes& sizes) const {
  MemoryPlan memory = memory_plan(sizes);
  for (auto& [value, location] : memory.values) move_into(frame, location);
  for (auto& [node, location] : memory.scratch) move_into(frame, location);
  for (MemoryCopy& copy : memory.final_copies) {
    move_into(frame, copy.from);
    move_into(frame, copy.to);
  }
  return plan_in(std::move(memory), sizes).steps;
}

bool Program::may_share_buffer(const Plan& plan, int input, int output) const {
  bool is_written = false;
  for (const Node* node : graph_.nodes()) {
    if (!lowerings_.contains(node)) continue;
    const std::vector<int> reads = positions_in(node->operands(), plan, Space::kInput, input);
    const std::vector<int> writes = positions_in(node->results(), plan, Space::kOutput, output);
    if (is_written && !reads.empty()) return false;
    for (const int read : reads) {
      for (const int write : writes) {
        const bool coincide = plan.memory.values.at(node->operand(read)).offset ==
                              plan.memory.values.at(node->result(write)).offset;
        if (!coincide || !lowerings_.at(node)->may_overwrite(read, write)) return false;
      }
    }
    is_written |= !writes.empty();
  }
  return std::ranges::none_of(plan.memory.final_copies, [&](const MemoryCopy& copy) {
    return copy.from.space == Space::kInput && copy.from.index == input;
  });
}

std::unique_ptr<Lowering> lower_as(std::shared_ptr<const Graph> graph,
                                   const LoweringContext& context) {
  return std::make_unique<GraphLowering>(std::move(graph), context);
}

}  // namespace fuseline::cuda
