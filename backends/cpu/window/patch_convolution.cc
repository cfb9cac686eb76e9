#include <memory>
#include <mutex>
#include <optional>

#include "backends/cpu/matmul/packed_weights.h"
#include "backends/cpu/window/convolution.h"
#include "graph/host_tensor.h"
#include "ops/source.h"
#include "ops/window.h"

namespace fuseline::cpu {
namespace {

// Beyond either of these, oneDNN is faster.
constexpr double kMostGathered = 16 << 10;
constexpr double kMostMultiplyAdds = 2e6;

constexpr std::int32_t kOutside = -1;

// The place in the input that a tap of an output reads along one axis.
std::int64_t tap_place(const Window& window, bool transposed, std::int64_t output, std::int64_t tap,
                       std::int64_t extent) {
  const std::int64_t reach = tap * window.dilation - window.pad_before;
  if (transposed && (output - reach) % window.stride != 0) return kOutside;
  const std::int64_t place =
      transposed ? (output - reach) / window.stride : output * window.stride + reach;
  return place >= 0 && place < extent ? place : kOutside;
}

// [taps, outputs]: the place in one channel of the input that each reads.
std::vector<std::int32_t> tap_table(const Convolution& op, const Extents& x, const Extents& y) {
  std::vector<std::int32_t> table = {0};
  std::int64_t outputs = 1;
  for (std::size_t axis = 2; axis < x.size(); ++axis) {
    const Window& window = op.windows[axis - 2];
    std::vector<std::int32_t> longer;
    for (std::int64_t tap = 0; tap < std::ssize(table) / outputs * window.size; ++tap) {
      for (std::int64_t output = 0; output < outputs * y[axis]; ++output) {
        const std::int64_t outer = table[tap / window.size * outputs + output / y[axis]];
        const std::int64_t inner =
            tap_place(window, op.transposed, output % y[axis], tap % window.size, x[axis]);
        longer.push_back(
            outer < 0 || inner < 0 ? kOutside : static_cast<std::int32_t>(outer * x[axis] + inner));
      }
    }
    table = std::move(longer);
    outputs *= y[axis];
  }
  return table;
}

// The weights as a matrix [out channels, in channels of a group x taps].
class PatchWeights {
 public:
  PatchWeights(const Convolution& op, const Tensor& weights) : op_(op), weights_(weights) {}

  const Tensor& matrix() {
    const std::scoped_lock lock(mutex_);
    return matrix_ ? *matrix_ : matrix_.emplace(op_.transposed ? regrouped() : weights_);
  }

  // Its transpose, for a convolution of one group.
  const PackedWeights& packed() {
    const Tensor& rows = matrix();
    const std::int64_t depth = rows.size() / rows.shape()[0];
    const std::scoped_lock lock(mutex_);
    return packed_ ? *packed_
                   : packed_.emplace(View{rows.data(), 1, depth}, depth, rows.shape()[0]);
  }

 private:
  // [groups, in, out, taps] -> [groups, out, in, taps]
  [[nodiscard]] Tensor regrouped() const {
    const std::int64_t in = weights_.shape()[0] / op_.groups;
    const std::int64_t out = weights_.shape()[1];
    const std::int64_t taps = element_count(std::span(weights_.shape()).subspan(2));
    const Tensor result = host_tensor(ElementType::kFloat32, {op_.groups * out, in * taps});
    std::int64_t next = 0;
    for (const std::int64_t offset :
         strided_offsets({op_.groups, out, in, taps}, {in * out * taps, taps, out * taps, 1})) {
      copy_element(weights_, offset, result, next++);
    }
    return result;
  }

  const Convolution& op_;
  const Tensor& weights_;
  std::mutex mutex_;
  std::optional<Tensor> matrix_;
  std::optional<PackedWeights> packed_;
};

// Channels count those of one group.
struct Patches {
  std::int64_t batch, groups, in_channels, out_channels, inputs, outputs;
  std::vector<std::int32_t> table;

  [[nodiscard]] std::int64_t depth() const { return in_channels * std::ssize(table) / outputs; }

  // Fills a matrix [depth, outputs] with these strides.
  void gather(const float* x, float* patches, std::int64_t depth_stride,
              std::int64_t output_stride) const {
    const std::int32_t* end = table.data() + table.size();
    for (std::int64_t channel = 0; channel < in_channels; ++channel, x += inputs) {
      for (const std::int32_t* places = table.data(); places != end; places += outputs) {
#pragma GCC unroll 4
        for (std::int64_t i = 0; i < outputs; ++i) {
          patches[i * output_stride] = places[i] == kOutside ? 0 : x[places[i]];
        }
        patches += depth_stride;
      }
    }
  }

  [[nodiscard]] bool is_pointwise() const {
    std::int32_t next = 0;
    return inputs == outputs && std::ssize(table) == outputs &&
           std::ranges::all_of(table, [&](std::int32_t place) { return place == next++; });
  }
};

// Weights x patches, with vectors along the outputs. Without `regrouped`, the weights are read
// where they lie.
Step along_outputs(Patches patches, const float* regrouped) {
  const std::int64_t depth = patches.depth();
  const std::int64_t stride = round_up(patches.outputs, kVectorFloats);
  const bool is_pointwise = patches.is_pointwise();
  return {"patches", "vectors of outputs", depth * stride * 4,
          [p = std::move(patches), regrouped, depth, stride, is_pointwise](const Frame& frame) {
            const float* weights = regrouped != nullptr ? regrouped : frame.operand<float>(1);
            float* matrix = floats_at(frame.scratch, 0);
            // Stale padding could hold denormals, which are slow.
            const float zero = 0;
            copy_view(4, {const_cast<float*>(&zero), 0, 0},
                      {matrix + stride - kVectorFloats, stride}, depth, kVectorFloats);
            for (std::int64_t part = 0; part < p.batch * p.groups; ++part) {
              float* x = frame.operand<float>(0) + part * p.in_channels * p.inputs;
              if (is_pointwise) {
                copy_view(4, {x, p.inputs}, {matrix, stride}, depth, p.outputs);
              } else {
                p.gather(x, matrix, stride, 1);
              }
              multiply_panel({.lhs = weights + part % p.groups * p.out_channels * depth,
                              .lhs_stride = depth,
                              .rhs = matrix,
                              .rhs_stride = stride,
                              .result = frame.result<float>() + part * p.out_channels * p.outputs,
                              .result_stride = p.outputs,
                              .rows = p.out_channels,
                              .depth = depth,
                              .columns = p.outputs});
            }
          }};
}

// Patches x weights, with vectors along the channels, for outputs too few to fill one.
// Without `packed`, the weights are read where they lie.
Step along_channels(Patches patches, const PackedWeights* packed) {
  const std::int64_t depth = patches.depth();
  const std::int64_t rows = patches.batch * patches.outputs;
  ScratchLayout layout;
  layout.add_floats(rows * depth);
  const std::int64_t sums_at = layout.add_floats(rows * patches.out_channels);
  return {"patches", "vectors of channels", layout.bytes(),
          [p = std::move(patches), packed, rows, depth, sums_at](const Frame& frame) {
            const WeightMatrix weights =
                packed != nullptr
                    ? packed->matrix()
                    : WeightMatrix::in_place(ElementType::kFloat32, {frame.operand(1), 1, depth},
                                             depth, p.out_channels);
            float* matrix = floats_at(frame.scratch, 0);
            float* sums = floats_at(frame.scratch, sums_at);
            for (std::int64_t image = 0; image < p.batch; ++image) {
              p.gather(frame.operand<float>(0) + image * p.in_channels * p.inputs,
                       matrix + image * p.outputs * depth, 1, depth);
            }
            weights.multiply({matrix, depth}, rows, {}, {sums, p.out_channels});
            for (std::int64_t image = 0; image < p.batch; ++image) {
              const std::int64_t at = image * p.outputs * p.out_channels;
              copy_view(4, {sums + at, 1, p.out_channels}, {frame.result<float>() + at, p.outputs},
                        p.out_channels, p.outputs);
            }
          }};
}

}  // namespace

Lowering lower_patch_convolution(const Node& node) {
  const Convolution& op = *node.as<Convolution>();
  const Tensor* constant = constant_of(node.operand(1));
  if (constant == nullptr && op.transposed) return [](const Sizes&, int) { return Step(); };
  auto weights = constant != nullptr ? std::make_shared<PatchWeights>(op, *constant) : nullptr;
  return [&node, &op, weights](const Sizes& sizes, int /*threads*/) {
    const Extents x = evaluate(node.operand(0)->shape(), sizes);
    const Extents y = evaluate(node.result()->shape(), sizes);
    const auto spatial = [](const Extents& shape) {
      return element_count(std::span(shape).subspan(2));
    };
    Patches patches = {x[0], op.groups, x[1] / op.groups, y[1] / op.groups, spatial(x), spatial(y)};
    const double gathered = static_cast<double>(x[0] * x[1]) *
                            spatial(evaluate(node.operand(1)->shape(), sizes)) * patches.outputs;
    if (gathered > kMostGathered || gathered * patches.out_channels > kMostMultiplyAdds ||
        patches.inputs > INT32_MAX) {
      return Step();
    }
    patches.table = tap_table(op, x, y);
    const std::int64_t table_bytes = patches.table.capacity() * sizeof(std::int32_t);
    Step step =
        op.groups == 1 && patches.outputs < kVectorFloats && patches.outputs < y[1]
            ? along_channels(std::move(patches), weights ? &weights->packed() : nullptr)
            : along_outputs(std::move(patches),
                            op.transposed ? weights->matrix().values<float>().data() : nullptr);
    step.held_bytes = table_bytes;
    return step;
  };
}

}  // namespace fuseline::cpu
