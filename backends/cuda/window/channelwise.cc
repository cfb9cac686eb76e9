#include <algorithm>
#include <numeric>

#include "backends/cuda/plan/divisor.h"
#include "backends/cuda/simple/simple_kernel.h"
#include "backends/cuda/window/kernels.h"
#include "backends/cuda/window/window_text.h"

namespace fuseline::cuda {
namespace {

constexpr int kChannelwiseThreads = 128;

// The kernel knows only images, so a signal is one row.
template <class T>
std::vector<T> as_two_axes(std::vector<T> axes, T unit) {
  if (axes.size() == 1) axes.insert(axes.begin(), unit);
  return axes;
}

const char* channelwise_kind(const Node& node) {
  const auto* pool = node.as<Pool>();
  if (pool == nullptr) return "kWeightedSum";
  if (pool->kind == PoolKind::kMax) return "kMaximum";
  return pool->kind == PoolKind::kMean ? "kMean" : "kPaddedMean";
}

// What one thread computes.
struct ThreadTile {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t width;  // Channels.
};

// Neighbouring windows share their loads, as far as that leaves enough threads.
ThreadTile thread_tile(const WindowBody& body, const Target& target) {
  const Shape& shape = body.sums->shape();
  ThreadTile tile = {.rows = shape.size() == 3 ? 1 : 2, .columns = 4, .width = 4};
  tile.width = std::gcd(shape.back().constant(), tile.width);
  const auto fit = [](std::int64_t& side, const Dim& extent) {
    if (extent.is_constant()) side = std::clamp<std::int64_t>(extent.constant(), 1, side);
  };
  fit(tile.rows, shape[1]);
  fit(tile.columns, shape[shape.size() - 2]);
  if (is_static(shape)) {
    const std::int64_t most =
        element_count(shape).constant() / tile.width / (target.processors * kChannelwiseThreads);
    fit(tile.rows, most / tile.columns);
    fit(tile.columns, most);
  }
  return tile;
}

class ChannelwiseLowering final : public Lowering {
 public:
  ChannelwiseLowering(const Graph& body, const PassOptions& options)
      : body_(body),
        tile_(thread_tile(body_, options.target)),
        kernel_(configured_kernel(
            "window/channelwise",
            absl::StrCat(
                declare_windows(*body_.anchor, as_two_axes(windows_of(*body_.anchor), {})),
                "constexpr auto kKind = Channelwise::", channelwise_kind(*body_.anchor), ";\n",
                declare_number("kChannels", channels()), declare_number("kRows", tile_.rows),
                declare_number("kColumns", tile_.columns),
                declare_number("kThreads", kChannelwiseThreads),
                declare_window_epilogue(body, static_cast<int>(tile_.width), options.precision)),
            "window/run")) {}

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    return {kernel_};
  }

  void plan(const NodePlanner& planner) const override {
    const auto sides = [&](const Value* tensor) {
      return as_two_axes<std::int64_t>(image_extents(tensor, planner.sizes), 1);
    };
    const Extents result = sides(body_.sums);
    const Extents tiles = {ceil_div(result[0], tile_.rows), ceil_div(result[1], tile_.columns)};
    const std::int64_t threads = body_.sums->shape()[0].evaluate(planner.sizes) *
                                 element_count(tiles) * (channels() / tile_.width);
    const Value* weights = body_.weights != nullptr ? body_.weights : body_.input;
    planner.add(
        launch_of_threads(kernel_, threads,
                          {planner.operand(body_.input->index()), planner.operand(weights->index()),
                           window_tensors(planner), threads, sides(body_.input), result,
                           pack_divisors(tiles), goes_backward(planner)},
                          kChannelwiseThreads));
  }

 private:
  [[nodiscard]] std::int64_t channels() const { return body_.sums->shape().back().constant(); }

  WindowBody body_;
  ThreadTile tile_;
  std::shared_ptr<const Kernel> kernel_;
};

}  // namespace

std::unique_ptr<Lowering> lower_channelwise(const Graph& body, const PassOptions& options) {
  return std::make_unique<ChannelwiseLowering>(body, options);
}

}  // namespace fuseline::cuda
