// Convolution along one axis, with vectors along that axis. The input, the weights and the result
// all keep their layouts, where oneDNN would reorder each and generate code for each length.
//
// A thread takes a tile of positions for a slice of the result's channels. It copies the input's
// channels, a few at a time, into lines that stay in the first-level cache, and adds their taps.
#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>

#include "backends/cpu/kernels/copy.h"
#include "backends/cpu/kernels/panel.h"
#include "backends/cpu/kernels/taps.h"
#include "backends/cpu/threads/parallel.h"
#include "backends/cpu/window/convolution.h"
#include "graph/host_tensor.h"
#include "graph/interrupt.h"
#include "ops/shared_copy.h"
#include "ops/source.h"
#include "ops/window.h"

namespace fuseline::cpu {
namespace {

constexpr std::int64_t kTilePositions = 128;
constexpr std::int64_t kFewestPositions = 12;  // With fewer, most lanes would be idle.
constexpr std::int64_t kLongestSpan = 512;
constexpr std::int64_t kLineFloats = 4 << 10;  // Of all lines together.
constexpr std::int64_t kMostRowsOfSlice = 384;

// A transposed convolution of stride s is a plain one with s rows for each channel of its result,
// which are then interleaved. [in, out, taps] -> [out, s, in, taps / s], with the taps reversed.
Tensor weights_by_phase(const Tensor& weights, std::int64_t stride) {
  const std::int64_t in = weights.shape()[0];
  const std::int64_t out = weights.shape()[1];
  const std::int64_t size = weights.shape()[2];
  const std::int64_t taps = size / stride;
  const Tensor phases = host_tensor(ElementType::kFloat32, {out, stride, in, taps});
  for (std::int64_t row = 0; row < out * stride; ++row) {
    float* last_tap = &weights.values<float>()[row / stride * size + row % stride + size - stride];
    copy_view(4, {last_tap, out * size, -stride}, {&phases.values<float>()[row * in * taps], taps},
              in, taps);
  }
  return shared_copy(phases);
}

// What lies inside `count` rows of this length, of the columns from `start` on.
UpcomingRows rows_at(const float* rows, std::int64_t length, std::int64_t count, std::int64_t start,
                     std::int64_t columns) {
  const std::int64_t first = std::clamp<std::int64_t>(start, 0, length);
  return {rows + first, length, count, std::min(start + columns, length) - first};
}

class SignalConvolution {
 public:
  // Without `phase_weights`, it reads the operand.
  SignalConvolution(const Convolution& op, const Extents& x, const Extents& y,
                    const float* phase_weights, int available)
      : window_(op.windows[0]),
        phase_weights_(phase_weights),
        in_channels_(x[1]),
        out_channels_(y[1]),
        inputs_(x[2]),
        outputs_(y[2]),
        positions_(y[2]) {
    if (op.transposed) {
      phases_ = window_.stride;
      skipped_ = window_.pad_before % phases_;
      positions_ = ceil_div(skipped_ + outputs_, phases_);
      const std::int64_t taps = window_.size / phases_;
      window_ = {.size = taps, .pad_before = taps - 1 - window_.pad_before / phases_};
    }
    tiles_ = ceil_div(positions_, kTilePositions);
    tile_ = round_up(ceil_div(positions_, tiles_), kVectorFloats);
    tiles_ = ceil_div(positions_, tile_);
    line_ = round_up(tile_ + window_.span() - 1, kVectorFloats);
    lines_ = ceil_div(in_channels_, ceil_div(in_channels_, kLineFloats / line_));
    for (std::int64_t k = 0; k < lines_ * window_.size; ++k) {
      offsets_.push_back(static_cast<std::int32_t>(k / window_.size * line_ +
                                                   k % window_.size * window_.dilation));
    }

    const double work = static_cast<double>(element_count(y)) * in_channels_ * window_.size;
    threads_ = threads_for(work, available);
    const std::int64_t to_share = threads_ > 1 ? ceil_div(4 * threads_, x[0] * tiles_) : 1;
    slices_ = std::max(ceil_div(out_channels_ * phases_, kMostRowsOfSlice),
                       std::min(to_share, out_channels_ * phases_ / 24));
    slices_ = std::min(slices_, out_channels_);
    tasks_ = x[0] * tiles_ * slices_;
    layout_.add_floats(lines_ * line_);
    sums_at_ = layout_.add_floats(ceil_div(out_channels_, slices_) * phases_ * tile_);
    interleaved_at_ = layout_.add_floats(phases_ * tile_);
  }

  [[nodiscard]] Step step() const {
    return {"taps", absl::StrCat("tiles=", tasks_, " threads=", threads_),
            threads_ * layout_.bytes(), *this, 4 * std::ssize(offsets_)};
  }

  void operator()(const Frame& frame) const {
    parallel_for(threads_, tasks_, [&](int thread, std::int64_t first, std::int64_t last) {
      for (std::int64_t task = first; task < last; ++task) {
        poll_interrupt();
        run_task(task, frame, frame.scratch + thread * layout_.bytes());
      }
    });
  }

 private:
  void run_task(std::int64_t task, const Frame& frame, std::byte* scratch) const {
    const std::int64_t image = task / tiles_ / slices_;
    const std::int64_t slice = task / tiles_ % slices_;
    const std::int64_t position = task % tiles_ * tile_;
    const std::int64_t first = part_start(out_channels_, slices_, slice);
    const std::int64_t channels = part_start(out_channels_, slices_, slice + 1) - first;
    const std::int64_t depth = in_channels_ * window_.size;
    const float* weights = phase_weights_ != nullptr ? phase_weights_ : frame.operand<float>(1);
    float* lines = floats_at(scratch, 0);
    float* sums = floats_at(scratch, sums_at_);
    float* x = frame.operand<float>(0) + image * in_channels_ * inputs_;
    float* y = frame.result<float>() + (image * out_channels_ + first) * outputs_;
    const std::int64_t start = position - window_.pad_before;
    for (std::int64_t in = 0; in < in_channels_; in += lines_) {
      const std::int64_t count = std::min(lines_, in_channels_ - in);
      read_lines(x + in * inputs_, count, start, lines);
      const std::int64_t next = in + count;
      const bool is_last = next == in_channels_;
      const std::array upcoming = {
          is_last ? rows_at(x, inputs_, lines_, start + tile_, line_)
                  : rows_at(x + next * inputs_, inputs_, std::min(lines_, in_channels_ - next),
                            start, line_),
          rows_at(y, outputs_, is_last ? channels : 0, position * phases_, tile_ * phases_)};
      add_taps({.weights = weights + first * phases_ * depth + in * window_.size,
                .weight_stride = depth,
                .signal = lines,
                .offsets = offsets_.data(),
                .sums = sums,
                .sum_stride = tile_,
                .rows = channels * phases_,
                .depth = count * window_.size,
                .columns = std::min(tile_, round_up(positions_ - position, kVectorFloats)),
                .is_first = in == 0,
                .upcoming = upcoming});
    }
    write_sums(sums, channels, position, floats_at(scratch, interleaved_at_), y);
  }

  // From `start` on, with zeros outside the input.
  void read_lines(float* x, std::int64_t count, std::int64_t start, float* lines) const {
    const std::int64_t first = std::max<std::int64_t>(start, 0);
    const std::int64_t length = std::min(start + line_, inputs_) - first;
    if (length < line_) std::fill_n(lines, count * line_, 0);
    if (length > 0)
      copy_view(4, {x + first, inputs_}, {lines + first - start, line_}, count, length);
  }

  void write_sums(float* sums, std::int64_t channels, std::int64_t position, float* interleaved,
                  float* y) const {
    const std::int64_t start = position * phases_ - skipped_;
    const std::int64_t first = std::max<std::int64_t>(start, 0);
    const std::int64_t length = std::min(start + tile_ * phases_, outputs_) - first;
    if (phases_ == 1) {
      copy_view(4, {sums, tile_}, {y + first, outputs_}, channels, length);
      return;
    }
    for (std::int64_t channel = 0; channel < channels; ++channel) {
      copy_view(4, {sums + channel * phases_ * tile_, 1, tile_}, {interleaved, phases_}, tile_,
                phases_);
      std::copy_n(interleaved + first - start, length, y + channel * outputs_ + first);
    }
  }

  Window window_;  // Of the plain convolution, whose stride is 1.
  const float* phase_weights_;
  std::int64_t in_channels_;
  std::int64_t out_channels_;
  std::int64_t inputs_;
  std::int64_t outputs_;
  std::int64_t positions_;  // Of the plain convolution.
  std::int64_t phases_ = 1;
  std::int64_t skipped_ = 0;  // The interleaved sums that come before the result.
  std::int64_t tiles_ = 0;
  std::int64_t tile_ = 0;
  std::int64_t line_ = 0;
  std::int64_t lines_ = 0;
  std::vector<std::int32_t> offsets_;  // Of each tap of each line.
  int threads_ = 1;
  std::int64_t slices_ = 1;
  std::int64_t tasks_ = 0;
  ScratchLayout layout_;
  std::int64_t sums_at_ = 0;
  std::int64_t interleaved_at_ = 0;
};

struct PhaseWeights {
  std::once_flag is_made;
  Tensor tensor;
};

}  // namespace

Lowering lower_signal_convolution(const Node& node) {
  const Convolution& op = *node.as<Convolution>();
  const Window& window = op.windows[0];
  const Tensor* constant = constant_of(node.operand(1));
  const bool has_unit_steps = op.transposed ? constant != nullptr && window.dilation == 1 &&
                                                  window.size % window.stride == 0
                                            : window.stride == 1;
  if (op.windows.size() != 1 || op.groups != 1 || !has_unit_steps || window.span() > kLongestSpan) {
    return [](const Sizes&, int) { return Step(); };
  }
  return [&node, &op, constant, phases = std::make_shared<PhaseWeights>()](const Sizes& sizes,
                                                                           int threads) {
    const Extents x = evaluate(node.operand(0)->shape(), sizes);
    const Extents y = evaluate(node.result()->shape(), sizes);
    if ((op.transposed ? x : y)[2] < kFewestPositions) return Step();
    if (!op.transposed) return SignalConvolution(op, x, y, nullptr, threads).step();
    std::call_once(phases->is_made,
                   [&] { phases->tensor = weights_by_phase(*constant, op.windows[0].stride); });
    return SignalConvolution(op, x, y, phases->tensor.values<float>().data(), threads).step();
  };
}

}  // namespace fuseline::cpu
