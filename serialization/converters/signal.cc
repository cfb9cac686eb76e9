// Fourier transforms and their windows.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "ops/fourier.h"
#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"

namespace fuseline {
namespace {

constexpr std::int64_t kMostFourierPoints = 4096;

// Transforms [..., samples, parts]. Samples that are missing count as zero.
Value* lower_fourier(Conversion& node, Value* x, const Fourier& fourier) {
  const std::int64_t parts = x->shape().back().constant();
  if (!is_real(x->element()) || (parts != 1 && parts != 2)) {
    invalid(x->type().to_string(), " is neither a real nor a complex signal");
  }
  if (fourier.points < 1) invalid("a transform cannot have ", fourier.points, " points");
  if (fourier.points > kMostFourierPoints) {
    unsupported(fourier.points, " points pass the limit of ", kMostFourierPoints);
  }
  const int axis = x->rank() - 2;
  const std::int64_t sources = std::min(x->shape()[axis].constant(), fourier.source_size());
  Value* signals = node.widened(node.slice(x, axis, 0, sources));
  return node.cast(node.emit(fourier, {signals}), x->element());
}

Values convert_dft(Conversion& node) {
  Value* x = node.input(0);
  require_rank(x, 2);
  const int last = x->rank() - 2;
  std::int64_t given_axis = node.integer("axis", node.opset() < 20 ? 1 : last);
  if (Value* input = node.optional_input(2)) given_axis = node.known_size(input).constant();
  const int axis = resolve_axis(given_axis, x->rank());
  if (axis > last) invalid("the last axis holds the parts of a number, and cannot be transformed");

  Fourier fourier = {x->shape()[axis].constant(), node.flag("inverse"), node.flag("onesided")};
  if (Value* length = node.optional_input(1)) {
    fourier.points = node.known_size(length).constant();
  } else if (fourier.is_inverse && fourier.is_onesided) {
    fourier.points = 2 * (fourier.points - 1);
  }
  return {node.move_axis(lower_fourier(node, node.move_axis(x, axis, last), fourier), last, axis)};
}

// PyTorch's exporter leaves out the last axis of a real signal.
Values convert_stft(Conversion& node) {
  Value* x = node.input(0);
  require_rank(x, 2, 3);
  if (x->rank() == 2) x = node.insert_axis(x, 2);
  Value* window = node.optional_input(2);
  if (window != nullptr) require_rank(window, 1, 1);
  Dim length = window != nullptr ? window->shape()[0] : x->shape()[1];
  if (Value* given = node.optional_input(3)) length = node.known_size(given);
  const std::int64_t hop = node.known_size(node.input(1)).constant();
  if (hop < 1 || length.constant() < 1) invalid("a frame's step and length must be positive");

  const Dim spare = x->shape()[1] - length;
  if (spare.is_constant() && spare.constant() < 0) invalid("the signal is shorter than a frame");
  node.graph().assume_nonnegative(spare);
  Value* starts = node.mul(node.iota(floor_div(spare, hop) + 1, 0, 2), node.size(hop));
  Value* frames = lower_take_in_range(node, x, node.add(starts, node.iota(length, 1, 2)), 1);
  if (window != nullptr) frames = node.mul(frames, node.reshape(window, {length, 1}));
  return {lower_fourier(node, frames, {length.constant(), false, node.flag("onesided", true)})};
}

// first - second cos(t) + third cos(2t), with t going once round the circle.
Value* cosine_window(Conversion& node, double first, double second, double third) {
  const Dim size = node.known_size(node.input(0));
  if (size.is_constant() && size.constant() < 0) invalid("the size is negative");
  node.graph().assume_nonnegative(size);
  const auto as_double = [&](Value* x) { return node.cast(x, ElementType::kFloat64); };
  Value* share = node.div(as_double(node.iota(size)),
                          as_double(node.size(node.flag("periodic", true) ? size : size - 1)));
  const auto wave = [&](double amplitude, int cycles) {
    Value* angle = node.mul(share, node.number(share, 2 * std::numbers::pi * cycles));
    return node.mul(node.unary(PointwiseKind::kCos, angle), node.number(share, amplitude));
  };
  Value* window = node.add(node.sub(node.number(share, first), wave(second, 1)), wave(third, 2));
  return node.cast(window, element_type_from_onnx(node.integer("output_datatype", 1)));
}

Values convert_blackman_window(Conversion& node) { return {cosine_window(node, 0.42, 0.5, 0.08)}; }
Values convert_hann_window(Conversion& node) { return {cosine_window(node, 0.5, 0.5, 0)}; }
Values convert_hamming_window(Conversion& node) {
  if (node.opset() < 29) return {cosine_window(node, 25.0 / 46, 21.0 / 46, 0)};
  return {cosine_window(node, node.real("alpha", 0.54F), node.real("beta", 0.46F), 0)};
}

// A triangle for each mel bin. The standard spaces their corners evenly in mels, but stops one step
// short of the upper edge.
Values convert_mel_weight_matrix(Conversion& node) {
  using enum PointwiseKind;
  const auto number = [&](double value) { return node.scalar(ElementType::kFloat64, value); };
  const auto real = [&](Value* x) { return node.cast(x, ElementType::kFloat64); };
  const auto given = [&](int input) { return real(node.reshape(node.input(input), {})); };
  const auto mels = [&](int input) {
    return node.unary(kLog, node.add(node.div(given(input), number(700)), number(1)));
  };
  const Dim bins = node.known_size(node.input(0));
  const Dim points = node.known_size(node.input(1));
  node.graph().assume_nonnegative(min(bins, points));
  Value* step = node.div(node.sub(mels(4), mels(3)), real(node.size(bins + 2)));
  Value* spaced = node.add(mels(3), node.mul(real(node.iota(bins + 2)), step));
  Value* hertz = node.mul(node.sub(node.unary(kExp, spaced), number(1)), number(700));
  Value* corners =
      node.unary(kFloor, node.div(node.mul(hertz, real(node.size(points + 1))), given(2)));
  Value* peak = node.slice(corners, 0, 1, bins);
  Value* past = node.sub(real(node.iota(floor_div(points, 2) + 1, 0, 2)), peak);
  Value* foot = node.select(node.less(past, number(0)), node.slice(corners, 0, 0, bins),
                            node.slice(corners, 0, 2, bins));
  Value* width = node.pointwise(kMax, {node.unary(kAbs, node.sub(foot, peak)), number(1)});
  Value* weights = node.unary(kRelu, node.sub(number(1), node.div(node.unary(kAbs, past), width)));
  return {node.cast(weights, element_type_from_onnx(node.integer("output_datatype", 1)))};
}

}  // namespace

OpFamily signal_ops() {
  constexpr const char* kLimit = "at most 4,096 points";
  return {
      {"BlackmanWindow", convert_blackman_window, 1, "output_datatype periodic"},
      {"DFT", convert_dft, 3, "axis inverse onesided", kLimit},
      {"HammingWindow", convert_hamming_window, 1, "alpha beta output_datatype periodic"},
      {"HannWindow", convert_hann_window, 1, "output_datatype periodic"},
      {"MelWeightMatrix", convert_mel_weight_matrix, 5, "output_datatype"},
      {"STFT", convert_stft, 4, "onesided", kLimit},
  };
}

}  // namespace fuseline
