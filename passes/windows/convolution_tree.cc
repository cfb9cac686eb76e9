#include "passes/windows/convolution_tree.h"

#include <algorithm>

namespace fuseline {
namespace {

// The channels that each result sums over.
Dim summed_channels(const Convolution& op, const Value* weights) {
  return op.transposed ? floor_div(weights->shape()[0], op.groups) : weights->shape()[1];
}

class ConvolutionTree {
 public:
  ConvolutionTree(Builder& builder, const ShortConvolution& leaf)
      : builder_(builder), leaf_(leaf) {}

  Value* convolve(const Convolution& op, Value* x, Value* weights) {
    if (Value* result = leaf_(op, x, weights)) return result;
    const Dim channels = summed_channels(op, weights);
    if (channels.is_constant() && channels.constant() > 1) {
      return halves(channels.constant(), [&](std::int64_t first, std::int64_t count) {
        return convolve(op, slice_groups(x, 1, op.groups, first, count),
                        op.transposed ? slice_groups(weights, 0, op.groups, first, count)
                                      : builder_.slice(weights, 1, first, count));
      });
    }
    const auto longest = std::ranges::max_element(op.windows, {}, &Window::size);
    const int axis = static_cast<int>(longest - op.windows.begin()) + 2;
    return op.transposed ? spread_in_halves(op, x, weights, axis)
                         : gather_in_halves(op, x, weights, axis);
  }

 private:
  template <class Part>
  Value* halves(std::int64_t count, const Part& part) {
    Value* first = part(0, count / 2);
    return builder_.add(first, part(count / 2, count - count / 2));
  }

  // Takes the same range of each group along `axis`.
  Value* slice_groups(Value* x, int axis, std::int64_t groups, std::int64_t first,
                      std::int64_t count) {
    if (groups == 1) return builder_.slice(x, axis, first, count);
    Shape grouped = x->shape();
    grouped[axis] = floor_div(grouped[axis], groups);
    grouped.insert(grouped.begin() + axis, groups);
    Shape sliced = x->shape();
    sliced[axis] = groups * count;
    return builder_.reshape(builder_.slice(builder_.reshape(x, grouped), axis + 1, first, count),
                            sliced);
  }

  Value* padded(Value* x, int axis, std::int64_t before, std::int64_t after) {
    const auto zeros = [&](std::int64_t count) {
      Shape shape = x->shape();
      shape[axis] = count;
      return builder_.broadcast(builder_.with_rank(builder_.scalar(x->element(), 0), x->rank()),
                                shape);
    };
    Values parts = {x};
    if (before > 0) parts.insert(parts.begin(), zeros(before));
    if (after > 0) parts.push_back(zeros(after));
    return builder_.concat(std::move(parts), axis);
  }

  // Each half of the taps reads its own stretch of the padded input.
  Value* gather_in_halves(Convolution op, Value* x, Value* weights, int axis) {
    const Window whole = op.windows[axis - 2];
    x = padded(x, axis, whole.pad_before, whole.pad_after);
    return halves(whole.size, [&](std::int64_t first, std::int64_t count) {
      op.windows[axis - 2] = {count, whole.stride, whole.dilation};
      const Dim length = x->shape()[axis] - (whole.size - count) * whole.dilation;
      return convolve(op, builder_.slice(x, axis, first * whole.dilation, length),
                      builder_.slice(weights, axis, first, count));
    });
  }

  // Each half of the taps writes its own stretch of the result, which is then cropped.
  Value* spread_in_halves(Convolution op, Value* x, Value* weights, int axis) {
    const Window whole = op.windows[axis - 2];
    Value* sum = halves(whole.size, [&](std::int64_t first, std::int64_t count) {
      op.windows[axis - 2] = {count, whole.stride, whole.dilation};
      return padded(convolve(op, x, builder_.slice(weights, axis, first, count)), axis,
                    first * whole.dilation, (whole.size - first - count) * whole.dilation);
    });
    const Dim length = sum->shape()[axis] - whole.pad_before - whole.pad_after;
    return builder_.slice(padded(sum, axis, 0, -whole.pad_after), axis, whole.pad_before, length);
  }

  Builder& builder_;
  const ShortConvolution& leaf_;
};

}  // namespace

double summed_terms(const Convolution& op, const Value* weights) {
  const Dim channels = summed_channels(op, weights);
  auto terms = static_cast<double>(channels.is_constant() ? channels.constant() : 1);
  for (const Window& window : op.windows) terms *= static_cast<double>(window.size);
  return terms;
}

Value* convolve_in_parts(Builder& builder, const ShortConvolution& leaf, const Convolution& op,
                         Value* x, Value* weights) {
  return ConvolutionTree(builder, leaf).convolve(op, x, weights);
}

}  // namespace fuseline
