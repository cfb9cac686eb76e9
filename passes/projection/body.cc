#include "passes/projection/body.h"

#include <algorithm>
#include <numbers>

#include "ops/contract.h"
#include "ops/fused/planes.h"
#include "ops/fused/scaled.h"
#include "ops/pointwise.h"
#include "ops/reduction.h"
#include "ops/source.h"
#include "ops/weights.h"

namespace fuseline {
namespace {

void append_cone(Value* value, Values& cone) {
  if (std::ranges::find(cone, value) != cone.end()) return;
  if (is_tile_arithmetic(value)) {
    for (Value* operand : value->producer()->operands()) append_cone(operand, cone);
  }
  cone.push_back(value);
}

int find_or_add_branch(Value* operand, std::vector<ProjectionBody::Branch>& branches) {
  const auto found = std::ranges::find(branches, operand, &ProjectionBody::Branch::operand);
  if (found != branches.end()) return static_cast<int>(found - branches.begin());
  const Node* normalize = nullptr;
  for (const Value* value : elementwise_cone({computed_value(operand)})) {
    if (value->defined_by<Normalize>() != nullptr) normalize = value->producer();
  }
  branches.push_back({operand, normalize});
  return static_cast<int>(branches.size()) - 1;
}

bool has_matmul(const ProjectionBody::Section& section, const Value* result) {
  return std::ranges::count(section.matmuls, result, &ProjectionBody::Matmul::result) > 0;
}

// Adds `section`, taking in every earlier one that shares a matmul with it. After a chain, all do.
void merge_section(ProjectionBody::Section section, ProjectionBody& parts) {
  std::erase_if(parts.sections, [&](const ProjectionBody::Section& other) {
    const auto is_shared = [&](const auto& matmul) { return has_matmul(section, matmul.result); };
    if (!parts.chain && std::ranges::none_of(other.matmuls, is_shared)) return false;
    for (const ProjectionBody::Matmul& matmul : other.matmuls) {
      if (!is_shared(matmul)) section.matmuls.push_back(matmul);
    }
    section.outputs.insert(section.outputs.begin(), other.outputs.begin(), other.outputs.end());
    return true;
  });
  parts.sections.push_back(std::move(section));
}

// The matmul of rows that gives `leaf`, perhaps through Unscale, or null.
const Node* matmul_under(const Value* leaf) {
  const Value* sums = leaf->defined_by<Unscale>() != nullptr ? leaf->source() : leaf;
  return sums->defined_by<Contract>() != nullptr && !is_weight(leaf) ? sums->producer() : nullptr;
}

// The section that computes `value`. Adds its branches to `parts`, and any chain that it reads.
ProjectionBody::Section section_of(Value* value, ProjectionBody& parts) {
  ProjectionBody::Section section = {.width = value->shape().back().constant()};
  for (Value* leaf : elementwise_cone({value})) {
    const Node* matmul = matmul_under(leaf);
    if (matmul == nullptr) continue;
    Value* operand = matmul->operand(0);
    if (std::ranges::any_of(elementwise_cone({computed_value(operand)}), matmul_under)) {
      parts.chain = {.hidden = operand, .weight = matmul->operand(1), .result = leaf};
    } else {
      section.matmuls.push_back(
          {leaf, find_or_add_branch(operand, parts.branches), matmul->operand(1)});
    }
  }
  return section;
}

}  // namespace

Value* row_major_value(Value* output) {
  return output->defined_by<ToPlanes>() != nullptr ? output->source() : output;
}

Value* computed_value(Value* value) {
  value = row_major_value(value);
  return value->defined_by<ScaleToHalf>() != nullptr ? value->source() : value;
}

bool is_tile_arithmetic(const Value* value) {
  return value->producer() != nullptr && is_elementwise(*value->producer()) && !is_weight(value);
}

const Value* binary_logit(const Value* value) {
  if (!is_pointwise(value, PointwiseKind::kSigmoid)) return nullptr;
  const Value* logit = value->source();
  if (logit->defined_by<Cast>() != nullptr) logit = logit->source();
  const bool is_binary = is_pointwise(logit, PointwiseKind::kMul) &&
                         scalar_of(logit->source(1)) == std::numbers::ln2_v<float>;
  return is_binary ? logit->source(0) : nullptr;
}

Values elementwise_cone(const Values& roots) {
  Values cone;
  for (Value* root : roots) append_cone(root, cone);
  return cone;
}

ProjectionBody analyze_projection(const Graph& body) {
  ProjectionBody parts;
  for (int position = 0; position < std::ssize(body.outputs()); ++position) {
    Value* value = computed_value(body.outputs()[position]);
    if (value->defined_by<PeakExponents>() != nullptr) continue;
    parts.rows.assign(value->shape().begin(), value->shape().end() - 1);
    ProjectionBody::Section section = section_of(value, parts);
    section.outputs = {position};
    merge_section(std::move(section), parts);
  }
  if (parts.chain) {
    ProjectionBody::Section hidden = section_of(computed_value(parts.chain->hidden), parts);
    parts.sections.insert(parts.sections.begin(), std::move(hidden));
  }
  parts.has_planes = std::ranges::any_of(body.nodes(), [](const Node* node) {
    return node->as<ToPlanes>() != nullptr || node->as<FromPlanes>() != nullptr;
  });
  return parts;
}

}  // namespace fuseline
