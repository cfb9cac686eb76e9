// Pooling, one axis at a time: maxima and means are both separable, and every pass but the last
// then runs along dense memory.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "backends/cpu/lowering.h"
#include "backends/cpu/threads/parallel.h"
#include "graph/interrupt.h"
#include "ops/window.h"

namespace fuseline::cpu {
namespace {

// A longer one is added up in float64.
constexpr std::int64_t kLongWindow = 1024;

// [outer, extent, inner] -> [outer, windows, inner]
struct PoolPass {
  struct Taps {
    std::int64_t first;  // The offset of the first tap that is inside the input.
    std::int64_t count;
    float share;  // Of each in a mean.
  };

  std::int64_t outer;
  std::int64_t extent;
  std::int64_t inner;
  std::int64_t tap_stride;
  std::vector<Taps> windows;

  template <bool kIsMax>
  void run(const float* from, float* to) const {
    const auto combine = [](auto total, float value, float share) -> decltype(total) {
      // Unlike a branch on which is larger, one on NaN is predictable.
      if (kIsMax) return std::isnan(value) ? value : std::max<decltype(total)>(total, value);
      return total + value * share;
    };
    const float start = kIsMax ? -std::numeric_limits<float>::infinity() : 0;
    for (std::int64_t slab = 0; slab < outer; ++slab, from += extent * inner) {
      for (const auto [first, count, share] : windows) {
        const float* tap = from + first;
        if (count > kLongWindow) {
          poll_interrupt();
          for (std::int64_t i = 0; i < inner; ++i) {
            double total = start;
            for (std::int64_t t = 0; t < count; ++t) {
              total = combine(total, tap[t * tap_stride + i], share);
            }
            *to++ = static_cast<float>(total);
          }
          continue;
        }
        if (inner == 1) {
          float total = start;
          for (std::int64_t t = 0; t < count; ++t) {
            total = combine(total, tap[t * tap_stride], share);
          }
          *to++ = total;
          continue;
        }
        std::fill_n(to, inner, start);
        const float weight = share;
        for (std::int64_t t = 0; t < count; ++t, tap += tap_stride) {
#pragma omp simd
          for (std::int64_t i = 0; i < inner; ++i) to[i] = combine(to[i], tap[i], weight);
        }
        to += inner;
      }
    }
  }
};

PoolPass pool_pass(PoolKind kind, const Window& window, std::span<const std::int64_t> shape,
                   std::size_t axis, std::int64_t windows) {
  PoolPass pass = {element_count(shape.first(axis)), shape[axis],
                   element_count(shape.subspan(axis + 1))};
  pass.tap_stride = window.dilation * pass.inner;
  for (std::int64_t w = 0; w < windows; ++w) {
    const std::int64_t start = w * window.stride - window.pad_before;
    const auto taps_below = [&](std::int64_t place) {
      return std::min(window.size,
                      ceil_div(std::max<std::int64_t>(place - start, 0), window.dilation));
    };
    const std::int64_t count = taps_below(pass.extent) - taps_below(0);
    const std::int64_t first = count > 0 ? start + taps_below(0) * window.dilation : 0;
    pass.windows.push_back({first * pass.inner, count,
                            1 / static_cast<float>(kind == PoolKind::kMean ? count : window.size)});
  }
  return pass;
}

Step pool_step(const Pool& op, const Extents& x, const Extents& y, int available) {
  Extents shape(x.begin() + 2, x.end());
  const std::int64_t inputs = element_count(shape);
  std::vector<PoolPass> passes;
  ScratchLayout own;
  Extents offsets;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    passes.push_back(pool_pass(op.kind, op.windows[axis], shape, axis, y[axis + 2]));
    const auto is_empty = [](const PoolPass::Taps& taps) { return taps.count == 0; };
    if (std::ranges::any_of(passes.back().windows, is_empty)) return {};
    shape[axis] = y[axis + 2];
    if (axis + 1 < shape.size()) offsets.push_back(own.add_floats(element_count(shape)));
  }
  const int threads = threads_for(16 * kElementWork * element_count(x), available);
  const std::int64_t held_bytes = std::reduce(y.begin() + 2, y.end()) * sizeof(PoolPass::Taps);
  const auto run = op.kind == PoolKind::kMax ? &PoolPass::run<true> : &PoolPass::run<false>;
  return {"pool", absl::StrCat("threads=", threads), threads * own.bytes(),
          [=, outputs = element_count(shape), planes = x[0] * x[1]](const Frame& frame) {
            parallel_for(threads, planes, [&](int thread, std::int64_t first, std::int64_t last) {
              for (std::int64_t plane = first; plane < last; ++plane) {
                poll_interrupt();
                const float* from = frame.operand<float>(0) + plane * inputs;
                for (std::size_t i = 0; i < offsets.size(); ++i) {
                  float* to = floats_at(frame.scratch, thread * own.bytes() + offsets[i]);
                  (passes[i].*run)(std::exchange(from, to), to);
                }
                (passes.back().*run)(from, frame.result<float>() + plane * outputs);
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
