// Lowerings that converters of several families share.
#pragma once

#include "serialization/import/conversion.h"

namespace fuseline {

// NumPy's matmul. The result has the operands' type, unless another is given.
Value* lower_matmul(Conversion& node, Value* a, Value* b,
                    std::optional<ElementType> result_type = {});

// ONNX's Conv without its bias, under the node's attributes.
Value* lower_convolution(Conversion& node, Value* x, Value* weights);

// ONNX's Gather: the indices' axes take the place of `axis`.
Value* lower_take(Conversion& node, Value* x, Value* indices, int axis);
// The same, for indices that are known to lie from 0 to the end of the axis.
Value* lower_take_in_range(Conversion& node, Value* x, Value* indices, int axis);

// The nearest int64 index inside an axis of size `extent`.
Value* lower_clamp_index(Conversion& node, Value* places, const Dim& extent);

// Adds copies of the scalar `fill` at both ends of an axis.
Value* lower_constant_pad(Conversion& node, Value* x, int axis, const Dim& before, const Dim& after,
                          Value* fill);

// Repeats each element along an axis `count` times in a row.
Value* lower_repeat(Conversion& node, Value* x, int axis, const Dim& count);

Value* lower_softmax(Conversion& node, Value* x, int axis, bool logarithm);

// The int64 index along an axis, which stays, of the first NaN, or else of the first largest or
// smallest element.
Value* lower_arg_extreme(Conversion& node, Value* x, int axis, bool largest);

}  // namespace fuseline
