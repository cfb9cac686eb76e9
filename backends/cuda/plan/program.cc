#include "backends/cuda/plan/program.h"

#include <algorithm>
#include <functional>
#include <string_view>
#include <unordered_set>

#include "backends/cuda/dispatch.h"
#include "ops/source.h"

namespace fuseline::cuda {
namespace {

// The bytes of an input or an output that one operand or result takes.
struct BufferPart {
  int position;
  std::int64_t begin;
  std::int64_t end;

  [[nodiscard]] bool overlaps(const BufferPart& other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }
};

std::vector<BufferPart> parts_of(const Location& buffer, const Values& values, const Plan& plan,
                                 const Sizes& sizes) {
  std::vector<BufferPart> parts;
  for (int i = 0; i < std::ssize(values); ++i) {
    const auto [space, index, offset] = plan.memory.values.at(values[i]);
    if (space != buffer.space || index != buffer.index) continue;
    parts.push_back({i, offset, offset + values[i]->type().bytes().evaluate(sizes)});
  }
  return parts;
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
  for (const Value* value : planner.node.operands()) {
    frame.inputs.push_back(memory.values.at(value));
  }
  for (const Value* value : planner.node.results()) {
    frame.outputs.push_back(memory.values.at(value));
  }
  if (memory.scratch.contains(&planner.node)) frame.arena = planner.scratch();
  return frame;
}

Program::Program(const Graph& graph, const LoweringContext& context)
    : graph_(graph), packer_(context.constants) {
  for (const Node* node : graph.nodes()) {
    if (const auto* constant = node->as<Constant>()) {
      constants_[node->result()] = context.add_constant(constant->value);
    } else if (is_computed_ahead(*node)) {
      const bool is_read_later = !std::ranges::all_of(
          node->result()->users(), [](const Node* user) { return is_computed_ahead(*user); });
      if (is_read_later) packer_.compute_ahead(node->result());
    } else if (!is_free(*node)) {
      try {
        lowerings_[node] = lower(*node, {context.options, context.constants, &packer_});
      } catch (const Error& error) {
        throw Error(error.code(), absl::StrCat("node '", node->name(), "': ", error.what()));
      }
    }
  }
  packer_.finish();
}

std::vector<std::shared_ptr<const Kernel>> Program::kernels() const {
  std::vector<std::shared_ptr<const Kernel>> distinct = packer_.kernels();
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
  MemoryPlan memory = plan_memory(
      graph_, sizes, [&](const Value& value) { return constants_.at(&value); },
      [&](const Node& node) {
        return has_work(node, sizes) ? lowerings_.at(&node)->scratch_bytes(sizes) : 0;
      },
      packer_.computed_ahead());
  packer_.reserve(memory, static_cast<int>(graph_.nodes().size()));
  return memory;
}

Plan Program::plan_in(MemoryPlan memory, const Sizes& sizes) const {
  Plan plan = {.memory = std::move(memory)};
  packer_.plan(plan);
  for (const Node* node : graph_.nodes()) {
    if (has_work(*node, sizes)) lowerings_.at(node)->plan({*node, sizes, plan});
  }
  for (const MemoryCopy& copy : plan.memory.final_copies) plan.steps.emplace_back(nullptr, copy);
  packer_.take_over_first_fill(plan);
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

bool Program::may_share_buffer(const Plan& plan, const Sizes& sizes, int input, int output) const {
  std::vector<BufferPart> written;
  for (const Node* node : graph_.nodes()) {
    if (!lowerings_.contains(node)) continue;
    const auto writes = parts_of({Space::kOutput, output}, node->results(), plan, sizes);
    for (const BufferPart& read : parts_of({Space::kInput, input}, node->operands(), plan, sizes)) {
      const auto spoils = [&](const BufferPart& write) {
        return read.overlaps(write) &&
               (read.begin != write.begin || read.end != write.end ||
                !lowerings_.at(node)->may_overwrite(read.position, write.position));
      };
      if (std::ranges::any_of(written, std::bind_front(&BufferPart::overlaps, read)) ||
          std::ranges::any_of(writes, spoils)) {
        return false;
      }
    }
    written.insert(written.end(), writes.begin(), writes.end());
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
