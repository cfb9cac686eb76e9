#include "passes/matmul/sections.h"

#include <algorithm>
#include <deque>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "ops/contract.h"
#include "ops/fused/library_call.h"
#include "ops/movement.h"
#include "ops/pointwise.h"
#include "ops/source.h"
#include "ops/weights.h"
#include "passes/matmul/body.h"
#include "passes/outline.h"

namespace fuseline {
namespace {

bool is_storable(const Value* value) {
  return value->element() == ElementType::kFloat32 || is_half(value->element());
}

bool widens_its_operand(const Node& node) {
  return node.as<Cast>() != nullptr &&
         size_of(node.result()->element()) > size_of(node.operand(0)->element());
}

// Two matmuls share a tile if they share its rows.
bool may_share_tiles(const Node& a, const Node& b) {
  return a.operand(0) == b.operand(0) && a.operand(1)->type() == b.operand(1)->type() &&
         has_weights_by_rows(a) == has_weights_by_rows(b);
}

class SectionFinder {
 public:
  explicit SectionFinder(const PassContext& context) : context_(context) {}

  std::vector<MatmulSection> find(const Graph& graph) && {
    for (Node* node : graph.nodes()) {
      int level = 0;
      for (const Value* operand : node->operands()) level = std::max(level, level_of(operand));
      if (suits_matmul_kernel(*node, context_)) {
        owners_[node] = &drafts_.emplace_back(Draft{{++level, {node}}});
      } else if (may_follow_matmul(*node)) {
        extend_epilogue(node, level);
      }
      levels_[node] = level;
    }
    std::vector<MatmulSection> sections;
    for (Draft& draft : drafts_) {
      if (!draft.section.matmuls.empty()) sections.push_back(finished(std::move(draft.section)));
    }
    return sections;
  }

 private:
  struct Draft {
    MatmulSection section;
    std::set<const Value*> wide_sides;  // Those that have both rows and columns.
    std::set<const Value*> other_sides;
  };

  [[nodiscard]] int level_of(const Value* value) const {
    return value->producer() != nullptr ? levels_.at(value->producer()) : 0;
  }

  [[nodiscard]] Draft* owner_of(const Value* value) const {
    const auto found = owners_.find(value->producer());
    return found != owners_.end() ? found->second : nullptr;
  }

  static bool may_follow_matmul(const Node& node) {
    if (node.as<Reshape>() == nullptr && !is_elementwise(node)) return false;
    return node.result()->rank() > 0 && node.result()->element() != ElementType::kFloat64;
  }

  void extend_epilogue(Node* node, int level) {
    const Shape& shape = node->result()->shape();
    std::vector<Draft*> joined;
    Values sides;
    for (Value* operand : node->operands()) {
      if (level_of(operand) < level) {
        if (!scalar_of(operand)) sides.push_back(operand);
        continue;
      }
      Draft* owner = owner_of(operand);
      if (owner == nullptr || operand->shape().back() != shape.back()) return;
      if (operand->shape() != shape && node->as<Reshape>() == nullptr) return;
      if (std::ranges::count(joined, owner) == 0) joined.push_back(owner);
    }
    if (joined.empty()) return;

    Draft whole = *joined.front();
    for (const Draft* other : std::span(joined).subspan(1)) {
      if (!absorb(whole, *other)) return;
    }
    for (Value* side : sides) {
      if (!add_side(whole, side, shape)) return;
    }
    whole.section.epilogue.push_back(node);
    if (!fits_kernel(whole)) return;
    for (Draft* part : joined) *part = {};
    *joined.front() = std::move(whole);
    owners_[node] = nullptr;
    for (const Node* member : joined.front()->section.nodes()) {
      if (owners_.contains(member)) owners_[member] = joined.front();
    }
  }

  static bool absorb(Draft& whole, const Draft& other) {
    MatmulSection& section = whole.section;
    std::ranges::copy(other.section.matmuls, std::back_inserter(section.matmuls));
    for (Node* node : other.section.epilogue) section.epilogue.push_back(node);
    whole.wide_sides.insert(other.wide_sides.begin(), other.wide_sides.end());
    whole.other_sides.insert(other.other_sides.begin(), other.other_sides.end());
    return section.matmuls.size() == 2 && may_share_tiles(*section.matmuls[0], *section.matmuls[1]);
  }

  // The one operand of an op that the epilogue had better do itself, such as the cast of a mask.
  [[nodiscard]] Value* source_of_side(const Value* side) const {
    const Node* node = side->producer();
    if (node == nullptr || !is_elementwise(*node) || !side->has_one_use() || is_weight(side) ||
        owner_of(side) != nullptr) {
      return nullptr;
    }
    Values sources = node->operands();
    sources.erase(std::ranges::remove_if(
                      sources, [](const Value* operand) { return scalar_of(operand).has_value(); })
                      .begin(),
                  sources.end());
    if (sources.size() != 1 || owner_of(sources[0]) != nullptr) return nullptr;
    return is_storable(sources[0]) || side->shape().back() == 1 ? sources[0] : nullptr;
  }

  bool add_side(Draft& draft, Value* value, const Shape& shape) const {
    if (Value* source = source_of_side(value)) {
      if (!add_side(draft, source, shape)) return false;
      draft.section.epilogue.push_back(value->producer());
      return true;
    }
    const std::optional<MatmulSide> side = MatmulSide::of(value, shape);
    if (!side || (side->has_columns && !is_storable(value))) return false;
    (side->has_columns && side->rows != 1 ? draft.wide_sides : draft.other_sides).insert(value);
    // The kernel reads a side in one way, which across a Reshape might not be right for all uses.
    return side->rows == 1 || value->shape() == shape || value->has_one_use() ||
           std::ranges::none_of(draft.section.epilogue, &Node::as<Reshape>);
  }

  [[nodiscard]] bool fits_kernel(const Draft& draft) const {
    const MatmulLimits& limits = context_.capabilities.matmul.value();
    return epilogue_cost(draft.section.epilogue) <= limits.most_epilogue_cost &&
           std::ssize(draft.wide_sides) <= limits.most_sides &&
           std::ssize(draft.other_sides) <= limits.most_sides;
  }

  // What is not worth storing, or cannot be stored, is left to those who need it. If the epilogue
  // needs it too, it is computed twice.
  [[nodiscard]] MatmulSection finished(MatmulSection section) const {
    const Draft* own = owner_of(section.matmuls.front()->result());
    Values pending = escaping_values(section.nodes());
    for (std::size_t i = 0; i < pending.size(); ++i) {
      Value* value = pending[i];
      const Node& node = *value->producer();
      if (node.as<Reshape>() == nullptr && !widens_its_operand(node) && is_storable(value)) {
        section.results.push_back(value);
        continue;
      }
      for (Value* operand : node.operands()) {
        if (owner_of(operand) == own && std::ranges::count(pending, operand) == 0) {
          pending.push_back(operand);
        }
      }
    }
    return section;
  }

  const PassContext& context_;
  std::deque<Draft> drafts_;                         // One that has joined another is left empty.
  absl::flat_hash_map<const Node*, Draft*> owners_;  // Lacks the ops on sides.
  absl::flat_hash_map<const Node*, int> levels_;
};

}  // namespace

std::vector<Node*> MatmulSection::nodes() const {
  std::vector<Node*> all = matmuls;
  all.insert(all.end(), epilogue.begin(), epilogue.end());
  return all;
}

bool suits_matmul_kernel(const Node& node, const PassContext& context) {
  if (!is_matmul_with_matrix(node) || node.as<Contract>()->is_scaled()) return false;
  const MatmulLimits& limits = context.capabilities.matmul.value();
  const Value* matrix = node.operand(1);
  // TF32 operands must run along the depth.
  const bool takes_float32 = context.precision == Precision::kFast &&
                             (!has_weights_by_rows(node) || constant_of(matrix) != nullptr);
  if (!is_storable(matrix) || (!is_half(matrix->element()) && !takes_float32) ||
      !is_static(matrix->shape()) || is_weight(node.operand(0))) {
    return false;
  }
  // The kernel does not split a sum, so a long one with few columns would leave the GPU idle.
  constexpr std::int64_t kMostDepthPerColumn = 16;
  const std::int64_t depth = node.operand(0)->shape().back().constant();
  const std::int64_t width = node.result()->shape().back().constant();
  return depth % limits.width_step == 0 && width % limits.width_step == 0 &&
         depth * width >= limits.fewest_weights && depth <= kMostDepthPerColumn * width &&
         width <= limits.most_width;
}

std::vector<MatmulSection> find_matmul_sections(const Graph& graph, const PassContext& context) {
  return SectionFinder(context).find(graph);
}

}  // namespace fuseline
