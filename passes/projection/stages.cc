#include "passes/projection/stages.h"

#include <algorithm>

#include "ops/fused/planes.h"
#include "ops/fused/scaled.h"
#include "ops/pointwise.h"
#include "ops/reduction.h"
#include "ops/weights.h"
#include "passes/projection/body.h"
#include "passes/projection/narrow.h"

namespace fuseline {
namespace {

bool is_fusable_type(ElementType type) { return type == ElementType::kFloat32 || is_half(type); }

// A value that is narrowed and at once widened again is meant to be stored between the two. One
// that is widened for a LayerNorm is better stored narrow, and widened by the kernel that reads it.
bool widens_stored_value(const Node& node) {
  if (node.as<Cast>() == nullptr ||
      size_of(node.result()->element()) <= size_of(node.operand(0)->element())) {
    return false;
  }
  return node.operand(0)->defined_by<Cast>() != nullptr ||
         std::ranges::any_of(node.result()->users(),
                             [](const Node* user) { return user->as<Normalize>() != nullptr; });
}

bool scales_for_storage(const Node& node) {
  return node.as<PeakExponents>() != nullptr || node.as<ScaleToHalf>() != nullptr;
}

}  // namespace

std::optional<std::string> projection_obstacle(const Node& matmul,
                                               const Capabilities& capabilities) {
  if (!capabilities.projection) return "the device has no kernel for it";
  const ProjectionLimits& limits = *capabilities.projection;
  // Each tile reads all of the weights, which pays only over many rows.
  constexpr std::int64_t kFewestRows = 16;

  const Value* weight = matmul.operand(1);
  // Scaling lengthens the formula, which must still be a weight then.
  if (!is_weight(weight, 256)) return "the matrix is not a weight";
  if (!is_fusable_type(weight->element())) {
    return absl::StrCat("its type is ", name_of(weight->element()));
  }
  const std::int64_t depth = weight->shape()[0].constant();
  const std::int64_t width = weight->shape()[1].constant();
  const Shape& shape = matmul.operand(0)->shape();
  const Dim rows = element_count(std::span(shape).first(shape.size() - 1));
  // A fused kernel that reads a live weight in place saves a copy, however few the rows.
  const bool needs_rows = capabilities.packs_live_weights || !is_live_weight(weight);
  if (depth < 2 || width < 2 || is_weight(matmul.result()) ||
      (needs_rows && rows.is_constant() && rows.constant() < kFewestRows)) {
    return "the matmul is too small to gain";
  }
  if (depth % limits.width_step != 0 || width % limits.width_step != 0) {
    return absl::StrCat("the weight ", to_string(weight->shape()), " is not in multiples of ",
                        limits.width_step);
  }
  const std::int64_t most_weights =
      shape.size() >= 4 ? limits.most_pair_weights : limits.most_weights;
  if (depth > limits.most_operand_width || depth * width > most_weights) {
    return absl::StrCat("the weight ", to_string(weight->shape()),
                        " is too large to pass through every block");
  }
  return std::nullopt;
}

bool has_fusable_types(const Node& node) {
  const auto fits = [](const Value* value) {
    return is_per_row(value) || is_fusable_type(value->element());
  };
  return fits(node.result()) && std::ranges::all_of(node.operands(), fits);
}

bool is_pairwise_contraction(const Node& node) {
  const auto* op = node.as<Contract>();
  if (op == nullptr || op->result.size() < 3 || op->summed().size() != 1 ||
      !node.result()->shape().back().is_constant()) {
    return false;
  }
  const auto outside_plane = [](std::string letters) {
    return letters.size() < 3 ? "" : letters.erase(letters.size() - 3, 2);
  };
  const std::string batch = op->batch();
  return outside_plane(op->lhs) == batch && outside_plane(op->rhs) == batch &&
         outside_plane(op->result) == batch;
}

Stages::Stages(const Graph& graph, const PassContext& context) {
  constexpr int kDeepestEpilogue = 32;
  for (const Value* input : graph.inputs()) places_[input] = {};
  const std::optional<ProjectionLimits>& limits = context.capabilities.projection;
  for (const Node* node : graph.nodes()) {
    if (limits && limits->reads_planes_in_epilogue) postpone_gate(*node, context.capabilities);
    Place place;
    for (const Value* operand : node->operands()) place.stage = std::max(place.stage, of(operand));
    for (const Value* operand : node->operands()) {
      if (of(operand) == place.stage) {
        place.depth = std::max(place.depth, places_.at(operand).depth + 1);
      }
    }
    if (opens_stage(*node, context)) {
      place = {(place.stage + 1) | 1, 0};
    } else if (!scales_for_storage(*node) &&
               (place.depth > kDeepestEpilogue || !continues_epilogue(*node, place.stage))) {
      place = {place.stage + place.stage % 2, 0};
    }
    for (const Value* result : node->results()) places_[result] = place;
  }
}

int Stages::of(const Value* value) const { return places_.at(value).stage; }

// Two kinds of gate are not stored: one of planes that is much wider than its operand, and one that
// joins the next projection. It waits for what it gates, so that `node` joins its epilogue. Nothing
// else uses the values that move, so no other stage changes.
void Stages::postpone_gate(const Node& node, const Capabilities& capabilities) {
  if (!is_elementwise(node) || node.operands().size() != 2) return;
  const int side = of(node.operand(0)) > of(node.operand(1)) ? 0 : 1;
  const Value* stored = node.operand(side);
  const Node* source = stored->producer();
  if (source == nullptr || is_open(stored) || is_elementwise(*source) ||
      source->as<Normalize>() != nullptr) {
    return;
  }
  std::vector<const Value*> gate = {node.operand(1 - side)};
  const auto may_move = [&](const Value* value) {
    return is_open(value) && of(value) < of(stored) && value->has_one_use() &&
           value->shape() == stored->shape();
  };
  while (may_move(gate.back()) && is_elementwise(*gate.back()->producer())) {
    const Values& operands = gate.back()->producer()->operands();
    const auto is_moved = [&](const Value* operand) { return of(operand) == of(gate.back()); };
    if (std::ranges::count_if(operands, is_moved) != 1) return;
    gate.push_back(*std::ranges::find_if(operands, is_moved));
  }
  const Value* matmul = gate.back();
  if (!may_move(matmul) || !is_row_matmul(*matmul->producer())) return;
  const bool waits =
      source->as<FromPlanes>() != nullptr
          ? 2 * matmul->source()->shape().back().constant() <= matmul->shape().back().constant()
          : joins_next_projection(gate.front(), node.result(), capabilities);
  if (!waits) return;
  for (const Value* value : gate) places_[value].stage = of(stored) + 1;
}

bool Stages::opens_stage(const Node& node, const PassContext& context) const {
  if (!is_row_matmul(node) || projection_obstacle(node, context.capabilities)) return false;
  if (!context.capabilities.projection->needs_half_operands || is_half(node.operand(0)->element()))
    return true;
  // A float32 matmul that would stand alone is no faster than on the library.
  return context.precision == Precision::kFast && follows_fusable_work(node.operand(0));
}

bool Stages::follows_fusable_work(const Value* value, int depth) const {
  constexpr int kDeepest = 6;
  const Node* node = value->producer();
  if (node == nullptr || is_per_row(value)) return false;
  if (is_open(value) || node->as<Normalize>() != nullptr || node->as<Unscale>() != nullptr) {
    return true;
  }
  return is_elementwise(*node) && depth < kDeepest &&
         std::ranges::any_of(
             node->operands(),
             [&](const Value* operand) { return follows_fusable_work(operand, depth + 1); });
}

bool Stages::continues_epilogue(const Node& node, int stage) const {
  return is_elementwise(node) && has_fusable_types(node) && !widens_stored_value(node) &&
         std::ranges::all_of(node.operands(), [&](const Value* operand) {
           return of(operand) != stage || operand->shape() == node.result()->shape();
         });
}

}  // namespace fuseline
