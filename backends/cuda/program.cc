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

}  // namespace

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

Plan Program::plan(const Sizes& sizes) const {
  const auto has_work = [&](const Node& node) {
    return lowerings_.contains(&node) && std::ranges::any_of(node.results(), [&](const Value* v) {
             return v->type().bytes().evaluate(sizes) > 0;
           });
  };
  Plan plan;
  plan.memory = plan_memory(
      graph_, sizes, [&](const Value& value) { return constants_.at(&value); },
      [&](const Node& node) {
        return has_work(node) ? lowerings_.at(&node)->scratch_bytes(sizes) : 0;
      });
  for (const Node* node : graph_.nodes()) {
    if (has_work(*node)) lowerings_.at(node)->plan({*node, sizes, plan});
  }
  for (const MemoryCopy& copy : plan.memory.final_copies) plan.steps.push_back({nullptr, copy});
  return plan;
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

}  // namespace fuseline::cuda
