// Layouts in place of copies: a kernel that takes strides can read through the movement ops before
// it, and write through those after it.
#pragma once

#include <functional>
#include <vector>

#include "graph/graph.h"

namespace fuseline {

// Element (i, j, ...) of a value is element offset + i * strides[0] + j * strides[1] + ... of the
// dense, row-major `base`. An axis that is broadcast or has the constant size 1 has stride 0.
struct StridedView {
  Value* base;
  Dim offset;
  Shape strides;
  std::vector<Node*> nodes;  // Those between the value and `base`, in the order of execution.
};

// Whether a kernel can take a view. Left empty, it takes any.
using ViewFilter = std::function<bool(const StridedView&)>;

// `value` as a view of the furthest value that Reshape, Transpose, Slice and Broadcast make it
// from, among those that strides describe and `accepts` passes. Failing any, of itself.
StridedView view_for_reading(Value* value, const ViewFilter& accepts = {});

// Likewise, `value` as a view of the furthest value that it becomes by Reshape and Transpose, each
// being the only use of the one before. It covers all of `base`, so its offset is 0.
StridedView view_for_writing(Value* value, const ViewFilter& accepts = {});

}  // namespace fuseline
