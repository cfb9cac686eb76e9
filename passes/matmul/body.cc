#include "passes/matmul/body.h"

#include <algorithm>
#include <array>

#include "ops/contract.h"
#include "ops/movement.h"
#include "ops/pointwise.h"
#include "ops/source.h"

namespace fuseline {
namespace {

// Adds what `value` is made from. The op that reads it has `shape`, or is broadcast to that.
void add_to_section(const Value* value, const Shape& shape, MatmulBody::Section& section) {
  const Node* node = value->producer();
  if (node == nullptr) {
    if (std::ranges::count(section.sides, value, &MatmulSide::value) == 0) {
      section.sides.push_back(MatmulSide::of(value, shape).value());
    }
    return;
  }
  const bool is_matmul = node->as<Contract>() != nullptr;
  std::vector<const Node*>& known = is_matmul ? section.matmuls : section.ops;
  if (constant_of(value) != nullptr || std::ranges::count(known, node) > 0) return;
  known.push_back(node);
  if (is_matmul) return;
  for (const Value* operand : node->operands()) {
    add_to_section(operand, node->as<Reshape>() != nullptr ? operand->shape() : shape, section);
  }
}

MatmulBody::Section section_for_outputs(const Graph& body, std::vector<int> outputs) {
  MatmulBody::Section section = {.outputs = std::move(outputs)};
  for (const int position : section.outputs) {
    const Value* output = body.outputs()[position];
    section.width = output->shape().back().constant();
    add_to_section(output, output->shape(), section);
  }
  return section;
}

}  // namespace

std::optional<MatmulSide> MatmulSide::of(const Value* value, const Shape& shape) {
  MatmulSide side = {value, value->shape().back() != 1, 1, 1};
  for (int axis = 0; axis + 1 < value->rank(); ++axis) {
    const Dim& extent = value->shape()[axis];
    if (extent != 1 && side.run != 1) return std::nullopt;
    side.rows = side.rows * extent;
    if (extent == 1 && side.rows != 1) side.run = side.run * shape[axis];
  }
  return side;
}

int epilogue_cost(std::span<const Node* const> ops) {
  using enum PointwiseKind;
  constexpr std::array kSingle = {kAdd,   kSub,  kMul,         kMin, kMax, kNeg, kAbs,   kRelu,
                                  kEqual, kLess, kLessOrEqual, kNot, kAnd, kOr,  kSelect};
  constexpr std::array kShort = {kDiv, kSqrt, kExp, kSigmoid, kSilu, kGelu};
  constexpr std::array kLong = {kLog, kErf, kTanh, kSoftplus};
  int cost = 0;
  for (const Node* node : ops) {
    const auto* op = node->as<Pointwise>();
    const auto is_among = [&](const auto& kinds) {
      return is_real(node->result()->element()) && std::ranges::count(kinds, op->kind) > 0;
    };
    if (op == nullptr || std::ranges::count(kSingle, op->kind) > 0) {
      cost += node->as<Reshape>() == nullptr ? 1 : 0;
    } else {
      cost += is_among(kShort) ? 12 : is_among(kLong) ? 24 : 100;
    }
  }
  return cost;
}

bool has_weights_by_rows(const Node& matmul) {
  const Contract& op = *matmul.as<Contract>();
  return op.rhs.front() == op.lhs.back();
}

MatmulBody analyze_matmuls(const Graph& body) {
  std::vector<MatmulBody::Section> sections;
  for (int position = 0; position < std::ssize(body.outputs()); ++position) {
    MatmulBody::Section own = section_for_outputs(body, {position});
    std::erase_if(sections, [&](const MatmulBody::Section& other) {
      if (std::ranges::find_first_of(other.matmuls, own.matmuls) == other.matmuls.end()) {
        return false;
      }
      own.outputs.insert(own.outputs.begin(), other.outputs.begin(), other.outputs.end());
      return true;
    });
    sections.push_back(section_for_outputs(body, own.outputs));
  }
  const Node& first = *sections.front().matmuls.front();
  const Shape& shape = first.operand(0)->shape();
  return {.type = first.operand(0)->element(),
          .rows = element_count(std::span(shape).first(shape.size() - 1)),
          .depth = shape.back().constant(),
          .weights_by_rows = has_weights_by_rows(first),
          .sections = std::move(sections)};
}

}  // namespace fuseline
