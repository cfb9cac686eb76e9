#include "passes/attention/named_axes.h"

#include <algorithm>

#include "ops/movement.h"

namespace fuseline {
namespace {

std::optional<Dim> exact_quotient(const Dim& a, const Dim& b) {
  if (b == 0) return std::nullopt;
  const Dim quotient = floor_div(a, b);
  return quotient * b == a ? std::optional(quotient) : std::nullopt;
}

}  // namespace

AxisRun NamedAxes::add(const Dim& size) {
  if (size == 1) return {};
  axes_.push_back({size});
  return {static_cast<int>(axes_.size()) - 1};
}

void NamedAxes::keep_whole(const AxisRun& run) {
  for (const int axis : run) axes_[axis].is_kept_whole = true;
}

AxisRun NamedAxes::leaves(const AxisRun& run) const {
  AxisRun all;
  for (const int axis : run) {
    const AxisRun& parts = axes_[axis].parts;
    std::ranges::copy(parts.empty() ? AxisRun{axis} : leaves(parts), std::back_inserter(all));
  }
  return all;
}

AxisRun NamedAxes::leaves(const AxisLabels& labels) const {
  AxisRun all;
  for (const AxisRun& run : labels) std::ranges::copy(leaves(run), std::back_inserter(all));
  return all;
}

bool NamedAxes::has(const AxisLabels& labels, const AxisRun& run) const {
  return !run.empty() && std::ranges::count(leaves(labels), leaves(run).front()) > 0;
}

Shape NamedAxes::shape_of(const AxisLabels& labels) const {
  Shape shape;
  for (const AxisRun& run : labels) {
    Dim& size = shape.emplace_back(1);
    for (const int axis : run) size = size * axes_[axis].size;
  }
  return shape;
}

std::optional<AxisLabels> NamedAxes::regroup(const AxisLabels& labels, const Shape& shape) {
  AxisRun pending = leaves(labels);
  std::ranges::reverse(pending);
  AxisLabels regrouped;
  for (Dim rest : shape) {
    AxisRun& run = regrouped.emplace_back();
    while (rest != 1) {
      if (pending.empty()) return std::nullopt;
      const int axis = pending.back();
      if (const auto quotient = exact_quotient(rest, axes_[axis].size)) {
        run.push_back(axis);
        pending.pop_back();
        rest = *quotient;
        continue;
      }
      const auto inner = exact_quotient(axes_[axis].size, rest);
      if (!inner || axes_[axis].is_kept_whole) return std::nullopt;
      const AxisRun parts = {add(rest).front(), add(*inner).front()};
      axes_[axis].parts = parts;
      pending.back() = parts[1];
      pending.push_back(parts[0]);
    }
  }
  return pending.empty() ? std::optional(regrouped) : std::nullopt;
}

std::optional<AxisLabels> NamedAxes::of_operand(const Node& node, const Value* operand,
                                                const AxisLabels& result) {
  if (node.as<Reshape>() != nullptr) return regroup(result, operand->shape());
  if (const auto* transpose = node.as<Transpose>()) {
    return permuted(result, inverse_permutation(transpose->permutation));
  }
  AxisLabels labels = result;
  for (int axis = 0; axis < operand->rank(); ++axis) {
    if (operand->shape()[axis] == 1) labels[axis].clear();
  }
  return labels;
}

Value* NamedAxes::arrange(Builder& builder, Value* value, const AxisLabels& labels,
                          const AxisLabels& frame) const {
  const AxisRun stored = leaves(labels);
  AxisLabels arranged = frame;
  std::vector<int> permutation;
  for (AxisRun& run : arranged) {
    if (!has(labels, run)) run.clear();
    for (const int axis : run) {
      permutation.push_back(static_cast<int>(std::ranges::find(stored, axis) - stored.begin()));
    }
  }
  if (!std::ranges::is_sorted(permutation)) {
    Shape split;
    for (const int axis : stored) split.push_back(axes_[axis].size);
    value = builder.transpose(builder.reshape(value, split), permutation);
  }
  return builder.reshape(value, shape_of(arranged));
}

}  // namespace fuseline
