#include "passes/projection/groups.h"

#include <algorithm>
#include <deque>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "ops/fused/planes.h"
#include "passes/outline.h"

namespace fuseline {
namespace {

std::int64_t total_width(const Values& values) {
  std::int64_t width = 0;
  for (const Value* value : values) width += value->shape().back().constant();
  return width;
}

ProjectionGroup joined(ProjectionGroup a, const ProjectionGroup& b) {
  a.matmuls.insert(a.matmuls.end(), b.matmuls.begin(), b.matmuls.end());
  a.epilogue.insert(a.epilogue.end(), b.epilogue.begin(), b.epilogue.end());
  return a;
}

// The contraction that reads the group's planes, if it writes any.
const Node* planes_reader(const ProjectionGroup& group) {
  for (const Node* node : group.epilogue) {
    if (node->as<ToPlanes>() != nullptr) return node->result()->users().front();
  }
  return nullptr;
}

class ProjectionGrouper {
 public:
  ProjectionGrouper(const Stages& stages, PassContext& context)
      : stages_(stages), context_(context), limits_(context.capabilities.projection.value()) {}

  std::vector<ProjectionGroup> run(const Graph& graph) && {
    for (Node* node : graph.nodes()) add_to_epilogue(node);
    for (ProjectionGroup& group : groups_) {
      if (!fits_kernel(group)) dissolve(group);
    }
    for (ProjectionGroup& group : groups_) sink_into_consumer(group);
    merge_siblings();
    std::erase_if(groups_, [](const ProjectionGroup& group) { return group.matmuls.empty(); });
    return {std::make_move_iterator(groups_.begin()), std::make_move_iterator(groups_.end())};
  }

 private:
  [[nodiscard]] ProjectionGroup* group_of(const Node* node) const {
    const auto found = owners_.find(node);
    return found != owners_.end() ? found->second : nullptr;
  }

  [[nodiscard]] int stage_of(const ProjectionGroup& group) const {
    int stage = 0;
    for (const Node* matmul : group.matmuls) {
      stage = std::max(stage, stages_.of(matmul->result()));
    }
    return stage;
  }

  void move_into(ProjectionGroup& into, ProjectionGroup& from) {
    if (&into == &from) return;
    for (const Node* node : from.nodes()) owners_[node] = &into;
    into = joined(std::move(into), std::exchange(from, {}));
  }

  void add_to_epilogue(Node* node) {
    const bool is_planes = node->as<ToPlanes>() != nullptr;
    if (node->results().size() != 1) return;
    const Value* value = is_planes ? node->operand(0) : node->result();
    if (!stages_.is_open(value)) return;
    if (node->as<Contract>() != nullptr) {
      owners_[node] = &groups_.emplace_back(ProjectionGroup{.matmuls = {node}});
      return;
    }
    ProjectionGroup* group = nullptr;
    for (const Value* operand : node->operands()) {
      if (stages_.of(operand) != stages_.of(value)) continue;
      if (group == nullptr) group = group_of(operand->producer());
      move_into(*group, *group_of(operand->producer()));
    }
    group->epilogue.push_back(node);
    owners_[node] = group;
  }

  [[nodiscard]] bool fits_kernel(const ProjectionGroup& group) const {
    return std::ssize(group.matmuls) <= limits_.most_meeting_matmuls &&
           total_width(group.operands()) <= limits_.most_operand_width;
  }

  void dissolve(ProjectionGroup& group) {
    for (const Node* matmul : group.matmuls) {
      context_.remark(*matmul,
                      "not fused: it and the matmuls that it meets do not fit in registers");
    }
    for (const Node* node : std::exchange(group, {}).nodes()) owners_.erase(node);
  }

  // The one later group whose epilogue uses all that `group` computes, if there is one.
  [[nodiscard]] ProjectionGroup* sole_consumer(const ProjectionGroup& group) const {
    const Values escaping = escaping_values(group.nodes());
    if (escaping.size() != 1 || !escaping[0]->has_one_use() || escaping[0]->is_output()) {
      return nullptr;
    }
    const Node* user = escaping[0]->users().front();
    const bool is_epilogue =
        user->as<Contract>() == nullptr && user->result()->shape() == escaping[0]->shape();
    return is_epilogue ? group_of(user) : nullptr;
  }

  // A gate that is no narrower than its operand is cheaper to compute where it is used than to
  // store.
  void sink_into_consumer(ProjectionGroup& group) {
    ProjectionGroup* consumer = sole_consumer(group);
    if (consumer == nullptr) return;
    const ProjectionGroup both = joined(*consumer, group);
    if (total_width(group.operands()) <= total_width({group.matmuls.front()->result()}) &&
        total_width(both.operands()) <= limits_.most_sunk_width && fits_kernel(both)) {
      move_into(*consumer, group);
    }
  }

  // Groups of channels exist to run one after another, so theirs stay apart.
  [[nodiscard]] bool may_merge(const ProjectionGroup& a, const ProjectionGroup& b) const {
    return context_.slicing.count == 1 || planes_reader(a) == nullptr ||
           planes_reader(b) == nullptr || planes_reader(a) == planes_reader(b);
  }

  void merge_siblings() {
    std::map<std::pair<int, Values>, std::vector<ProjectionGroup*>> families;
    for (ProjectionGroup& group : groups_) {
      if (group.matmuls.empty()) continue;
      auto& family = families[{stage_of(group), group.operands()}];
      const auto sibling = std::ranges::find_if(
          family, [&](const ProjectionGroup* other) { return may_merge(*other, group); });
      if (sibling != family.end()) {
        move_into(**sibling, group);
      } else {
        family.push_back(&group);
      }
    }
  }

  const Stages& stages_;
  PassContext& context_;
  const ProjectionLimits& limits_;
  std::deque<ProjectionGroup> groups_;  // One that has moved into another is left empty.
  absl::flat_hash_map<const Node*, ProjectionGroup*> owners_;
};

}  // namespace

std::vector<Node*> ProjectionGroup::nodes() const {
  std::vector<Node*> all = matmuls;
  all.insert(all.end(), epilogue.begin(), epilogue.end());
  return all;
}

Values ProjectionGroup::operands() const {
  Values distinct;
  for (const Node* matmul : matmuls) {
    if (std::ranges::count(distinct, matmul->operand(0)) == 0) {
      distinct.push_back(matmul->operand(0));
    }
  }
  return distinct;
}

std::vector<ProjectionGroup> group_projections(const Graph& graph, const Stages& stages,
                                               PassContext& context) {
  return ProjectionGrouper(stages, context).run(graph);
}

}  // namespace fuseline
