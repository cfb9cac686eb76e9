// Gives the axes of a computation names, and follows them through Reshape, Transpose and Broadcast,
// so that values of any shape and order can be brought to one.
#pragma once

#include <optional>
#include <vector>

#include "ops/builder.h"

namespace fuseline {

// The named axes that one axis of a value is merged from, outermost first. Size 1 has none.
using AxisRun = std::vector<int>;
// One run for each axis of a value.
using AxisLabels = std::vector<AxisRun>;

class NamedAxes {
 public:
  AxisRun add(const Dim& size);
  // A Reshape that cuts through any other axis splits it in two, in every run that has it.
  void keep_whole(const AxisRun& run);

  // The axes that remain after all splits, in order.
  [[nodiscard]] AxisRun leaves(const AxisRun& run) const;
  [[nodiscard]] AxisRun leaves(const AxisLabels& labels) const;
  [[nodiscard]] bool has(const AxisLabels& labels, const AxisRun& run) const;
  [[nodiscard]] Shape shape_of(const AxisLabels& labels) const;

  // The labels after a Reshape to `shape`, if its axes are runs of these.
  std::optional<AxisLabels> regroup(const AxisLabels& labels, const Shape& shape);
  // Those of an operand of `node`, given its result's. It is elementwise, or one of the three ops.
  std::optional<AxisLabels> of_operand(const Node& node, const Value* operand,
                                       const AxisLabels& result);

  // `value` with the axes of `frame`, which have at most one leaf each. Those that it lacks are 1.
  Value* arrange(Builder& builder, Value* value, const AxisLabels& labels,
                 const AxisLabels& frame) const;

 private:
  struct Axis {
    Dim size;
    AxisRun parts;
    bool is_kept_whole = false;
  };

  std::vector<Axis> axes_;
};

}  // namespace fuseline
