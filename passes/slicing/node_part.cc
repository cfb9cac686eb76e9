#include "passes/slicing/node_part.h"

#include <algorithm>
#include <map>

#include "ops/contract.h"
#include "ops/fused/fusion.h"
#include "ops/fused/scaled.h"
#include "ops/movement.h"
#include "ops/pointwise.h"
#include "ops/reduction.h"
#include "ops/weights.h"

namespace fuseline {
namespace {

// The axis that a Reshape leaves as it is.
std::optional<int> axis_before_reshape(const Shape& before, const Shape& after, int axis) {
  const Dim leading = element_count(std::span(after).first(axis));
  for (int old = 0; old < std::ssize(before); ++old) {
    if (before[old] == after[axis] && element_count(std::span(before).first(old)) == leading) {
      return old;
    }
  }
  return std::nullopt;
}

bool keeps_axis(const Node& node, int axis) {
  if (const auto* slice = node.as<Slice>()) return axis != slice->axis;
  if (const auto* concat = node.as<Concat>()) return axis != concat->axis;
  if (node.as<Normalize>() != nullptr || node.as<Softmax>() != nullptr ||
      node.as<PeakExponents>() != nullptr || node.as<ScaleToHalf>() != nullptr ||
      node.as<Unscale>() != nullptr) {
    return axis + 1 != node.result()->rank();
  }
  // An axis that is reduced has size 1, and is never sliced.
  return is_elementwise(node) || node.as<Broadcast>() != nullptr || node.as<Reduce>() != nullptr;
}

// The axis of an operand that the result's `axis` runs along.
std::optional<int> operand_axis(const Node& node, int operand, int axis) {
  const Shape& shape = node.operand(operand)->shape();
  if (axis == kWhole) return kWhole;
  if (const auto* transpose = node.as<Transpose>()) return transpose->permutation[axis];
  if (node.as<Reshape>() != nullptr)
    return axis_before_reshape(shape, node.result()->shape(), axis);
  if (const auto* contract = node.as<Contract>()) {
    const auto found = (operand == 0 ? contract->lhs : contract->rhs).find(contract->result[axis]);
    return found == std::string::npos ? kWhole : static_cast<int>(found);
  }
  if (!keeps_axis(node, axis)) return std::nullopt;
  return shape[axis] == 1 ? kWhole : axis;
}

Shape sliced_shape(const Value* value, int axis, const Dim& size) {
  Shape shape = value->shape();
  if (axis != kWhole) shape[axis] = size;
  return shape;
}

std::optional<NodePart> part_of_op(const Node& node, int axis, const Dim& size) {
  if (node.results().size() != 1 || (axis != kWhole && node.operands().empty()))
    return std::nullopt;
  NodePart part = {node.op()};
  if (node.as<Reshape>() != nullptr) part.op = Reshape{sliced_shape(node.result(), axis, size)};
  if (node.as<Broadcast>() != nullptr) part.op = Broadcast{sliced_shape(node.result(), axis, size)};
  for (int index = 0; index < std::ssize(node.operands()); ++index) {
    const std::optional<int> along = operand_axis(node, index, axis);
    if (!along || (*along != kWhole && is_weight(node.operand(index)))) return std::nullopt;
    part.operands.push_back({index, *along});
  }
  return part;
}

// Copies what the wanted outputs of a fusion's body need.
class BodyPart {
 public:
  explicit BodyPart(Dim size) : size_(std::move(size)) {}

  std::optional<NodePart> of(const Fusion& fusion, const std::vector<Portion>& results) && {
    for (const auto& [index, axis] : results) {
      const Value* output = fusion.body->outputs()[index];
      Value* copy = axis != kWhole && axis + 1 == output->rank() ? nullptr : portion(output, axis);
      if (copy == nullptr) return std::nullopt;
      body_->add_output(fusion.body->output_names()[index], copy);
    }
    body_->tidy();
    return NodePart{Fusion{fusion.kind, std::move(body_)}, std::move(operands_)};
  }

 private:
  Value* portion(const Value* value, int axis) {
    const auto [place, is_new] = copies_.try_emplace({value, axis});
    if (is_new)
      place->second = value->producer() == nullptr ? input(value, axis) : copy(value, axis);
    return place->second;
  }

  Value* input(const Value* value, int axis) {
    operands_.push_back({value->index(), axis});
    std::string name = absl::StrCat("in", body_->inputs().size());
    return value->is_weight_input()
               ? body_->add_weight(std::move(name), value->type())
               : body_->add_input(std::move(name),
                                  {value->element(), sliced_shape(value, axis, size_)});
  }

  Value* copy(const Value* value, int axis) {
    const Node& node = *value->producer();
    const std::optional<NodePart> part = part_of(node, {{value->index(), axis}}, size_);
    if (!part) return nullptr;
    Values operands;
    for (const auto& [index, along] : part->operands) {
      if (operands.emplace_back(portion(node.operand(index), along)) == nullptr) return nullptr;
    }
    return body_->add(part->op, std::move(operands), node.name())->result();
  }

  Dim size_;
  std::shared_ptr<Graph> body_ = std::make_shared<Graph>();
  std::vector<Portion> operands_;
  std::map<std::pair<const Value*, int>, Value*> copies_;  // Null where there is no such part.
};

}  // namespace

std::optional<NodePart> part_of(const Node& node, const std::vector<Portion>& results,
                                const Dim& size) {
  if (const auto* fusion = node.as<Fusion>()) return BodyPart(size).of(*fusion, results);
  return part_of_op(node, results.front().axis, size);
}

}  // namespace fuseline
