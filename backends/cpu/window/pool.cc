// Pooling, one axis at a time: maxima and means are both separable, and every pass but the last
// then runs along dense memory.
#include <algorithm>
#include <utility>

#include "backends/cpu/kernels/pool_taps.h"
#include "backends/cpu/lowering.h"
#include "backends/cpu/threads/parallel.h"
#include "graph/interrupt.h"
#include "ops/pointwise.h"
#include "ops/window.h"

namespace fuseline::cpu {
namespace {

// A longer one is added up in float64.
constexpr std::int64_t kLongWindow = 1024;

void pool_long_windows(const PoolTaps& work) {
  for (std::int64_t row = 0; row < work.rows; ++row) {
    for (std::int64_t i = 0; i < work.columns; ++i) {
      poll_interrupt();
      const float* tap = work.from + row * work.from_stride + i * work.step;
      double total = work.is_max ? *tap : 0;
      for (std::int64_t t = 0; t < work.taps; ++t) {
        const double value = tap[t * work.tap_stride];
        total = work.is_max ? scalar::maximum(total, value) : total + value * work.share;
      }
      work.to[row * work.to_stride + i] = static_cast<float>(total);
    }
  }
}

// [outer, extent, inner] -> [outer, windows, inner]
class PoolPass {
 public:
  PoolPass(PoolKind kind, const Window& window, std::span<const std::int64_t> shape,
           std::size_t axis, std::int64_t windows)
      : is_max_(kind == PoolKind::kMax),
        window_(window),
        outer_(element_count(shape.first(axis))),
        extent_(shape[axis]),
        inner_(element_count(shape.subspan(axis + 1))),
        windows_(windows) {
    for (std::int64_t w = 0; w < windows; ++w) {
      const std::int64_t start = w * window.stride - window.pad_before;
      const auto taps_below = [&](std::int64_t place) {
        return std::min(window.size,
                        ceil_div(std::max<std::int64_t>(place - start, 0), window.dilation));
      };
      const std::int64_t taps = taps_below(extent_) - taps_below(0);
      if (taps == window.size && !stretches_.empty() && stretches_.back().taps == taps) {
        ++stretches_.back().windows;
        continue;
      }
      stretches_.push_back({start + taps_below(0) * window.dilation, 1, taps,
                            1 / static_cast<float>(kind == PoolKind::kMean ? taps : window.size)});
    }
  }

  [[nodiscard]] bool has_empty_window() const {
    return std::ranges::count(stretches_, 0, &Stretch::taps) > 0;
  }
  [[nodiscard]] std::int64_t held_bytes() const { return stretches_.size() * sizeof(Stretch); }

  void run(const float* from, float* to) const {
    for (const auto [first, windows, taps, share] : stretches_) {
      // Vectors run along the windows of the last axis, and otherwise along `inner_`.
      const bool is_last = inner_ == 1;
      for (std::int64_t slab = 0; slab < (is_last ? 1 : outer_); ++slab) {
        (taps > kLongWindow ? pool_long_windows : pool_taps)(
            {.is_max = is_max_,
             .share = share,
             .taps = taps,
             .tap_stride = window_.dilation * inner_,
             .from = from + (slab * extent_ + first) * inner_,
             .from_stride = is_last ? extent_ : window_.stride * inner_,
             .step = is_last ? window_.stride : 1,
             .to = to + slab * windows_ * inner_,
             .to_stride = is_last ? windows_ : inner_,
             .rows = is_last ? outer_ : windows,
             .columns = is_last ? windows : inner_});
      }
      to += windows * inner_;
    }
  }

 private:
  // One window that meets the padding, or all those that do not.
  struct Stretch {
    std::int64_t first;  // The place of the first tap that is inside the input.
    std::int64_t windows;
    std::int64_t taps;
    float share;
  };

  bool is_max_;
  Window window_;
  std::int64_t outer_;
  std::int64_t extent_;
  std::int64_t inner_;
  std::int64_t windows_;
  std::vector<Stretch> stretches_;
};

Step pool_step(const Pool& op, const Extents& x, const Extents& y, int available) {
  Extents shape(x.begin() + 2, x.end());
  const std::int64_t inputs = element_count(shape);
  std::vector<PoolPass> passes;
  ScratchLayout own;
  Extents offsets;
  std::int64_t held_bytes = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const Window& window = op.windows[axis];
    const bool is_last = axis + 1 == shape.size();
    if (!is_last && window.size == 1 && window.stride == 1) continue;
    const PoolPass& pass = passes.emplace_back(op.kind, window, shape, axis, y[axis + 2]);
    if (pass.has_empty_window()) return {};
    held_bytes += pass.held_bytes();
    shape[axis] = y[axis + 2];
    if (!is_last) offsets.push_back(own.add_floats(element_count(shape)));
  }
  const int threads = threads_for(4 * kElementWork * element_count(x), available);
  return {"pool", absl::StrCat("threads=", threads), threads * own.bytes(),
          [=, outputs = element_count(shape), planes = x[0] * x[1]](const Frame& frame) {
            parallel_for(threads, planes, [&](int thread, std::int64_t first, std::int64_t last) {
              for (std::int64_t plane = first; plane < last; ++plane) {
                poll_interrupt();
                const float* from = frame.operand<float>(0) + plane * inputs;
                for (std::size_t i = 0; i < offsets.size(); ++i) {
                  float* to = floats_at(frame.scratch, thread * own.bytes() + offsets[i]);
                  passes[i].run(std::exchange(from, to), to);
                }
                passes.back().run(from, frame.result<float>() + plane * outputs);
              }
            });
          },
          held_bytes};
}

}  // namespace

Lowering lower_pool(const Node& node) {
  return [&node](const Sizes& sizes, int threads) {
    return pool_step(*node.as<Pool>(), evaluate(node.operand(0)->shape(), sizes),
                     evaluate(node.result()->shape(), sizes), threads);
  };
}

}  // namespace fuseline::cpu
