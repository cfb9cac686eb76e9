// Convolution along one or two axes, with no change of layout. A task sums a box of the result's
// plane in its own buffer, and takes the sums through the rest of the fusion. It copies its input a
// run of channels at a time, but spares that copy and the buffer where its kernel can.
#include <algorithm>
#include <memory>
#include <mutex>

#include "backends/cpu/kernels/depthwise.h"
#include "backends/cpu/kernels/filter_sums.h"
#include "backends/cpu/kernels/panel.h"
#include "backends/cpu/threads/parallel.h"
#include "backends/cpu/window/box_finisher.h"
#include "backends/cpu/window/convolution.h"
#include "graph/host_tensor.h"
#include "graph/interrupt.h"
#include "ops/shared_copy.h"
#include "ops/source.h"

namespace fuseline::cpu {
namespace {

class DirectConvolution {
 public:
  // Without `packed`, each call packs the weights.
  DirectConvolution(const Node& node, const FusedConvolution& fused, const Sizes& sizes,
                    const BoxCut& cut, const float* packed)
      : fused_(fused),
        cut_(cut),
        planes_(cut.planes()),
        offsets_(planes_.offsets(cut.layout.run)),
        packed_(packed),
        sums_stride_(round_up(planes_.places(cut.box), kVectorFloats) | kVectorFloats),
        input_at_(own_.add_floats(planes_.buffer_floats(cut.groups * cut.layout.run))),
        sums_at_(own_.add_floats(sum_rows() * sums_stride_)),
        bias_at_(own_.add_floats(sum_rows())),
        finisher_(node, fused, sizes, cut, own_) {
    if (cut.is_pointwise && cut.box[0] == 1 && cut.layout.run * input_plane() <= INT32_MAX) {
      for (std::int64_t channel = 0; channel < cut.layout.run; ++channel) {
        offsets_in_place_.push_back(static_cast<std::int32_t>(channel * input_plane()));
      }
    }
  }

  [[nodiscard]] std::int64_t scratch_bytes() const {
    return cut_.threads * own_.bytes() + (packed_ != nullptr ? 0 : cut_.layout.floats() * 4);
  }
  [[nodiscard]] std::int64_t held_bytes() const { return std::ssize(offsets_) * 8; }

  void operator()(const Frame& frame) const {
    const float* filters = packed_;
    if (filters == nullptr) {
      float* packed = floats_at(frame.scratch, cut_.threads * own_.bytes());
      cut_.layout.pack(frame.operand<float>(fused_.weights), packed, cut_.threads);
      filters = packed;
    }
    parallel_for(
        cut_.threads, cut_.tasks(), [&](int thread, std::int64_t first, std::int64_t last) {
          Worker worker = {frame, filters, frame.scratch + thread * own_.bytes(), cut_.task(first)};
          std::fill_n(floats_at(worker.own, bias_at_), sum_rows(), 0);
          for (std::int64_t i = first; i < last; ++i) {
            run_task(std::exchange(worker.next, cut_.task(std::min(i + 1, last - 1))), worker);
          }
        });
  }

 private:
  // One thread, over a range of tasks.
  struct Worker {
    const Frame& frame;
    const float* filters;
    std::byte* own;
    BoxTask next;
    InputPlanes::Margins margins;
  };

  // The filters that fill a group's last block write over the next group's rows, before it does.
  [[nodiscard]] std::int64_t sum_rows() const { return cut_.groups * cut_.filters + kFilterBlock; }
  [[nodiscard]] std::int64_t input_plane() const { return cut_.input[0] * cut_.input[1]; }
  [[nodiscard]] std::int64_t first_group(const BoxTask& task) const {
    return task.image * cut_.layout.groups + task.first_group;
  }
  [[nodiscard]] const float* input_of(const Frame& frame, const BoxTask& task,
                                      std::int64_t channel) const {
    return frame.operand<float>(fused_.input) +
           (first_group(task) * cut_.layout.channels + channel) * input_plane();
  }

  // What the run from `channel` on fetches for those after it.
  [[nodiscard]] std::array<Prefetch, 2> upcoming(const BoxTask& task, std::int64_t channel,
                                                 bool writes_in_place, const Worker& worker) const {
    const std::int64_t run = cut_.layout.run;
    if (channel + run < cut_.layout.channels) {
      return {planes_.source(task.box, input_of(worker.frame, task, channel + run), run)};
    }
    const BoxTask& next = worker.next;
    return {planes_.source(next.box, input_of(worker.frame, next, 0), next.groups * run),
            finisher_.written(worker.frame, writes_in_place ? next : task)};
  }

  void run_task(const BoxTask& task, Worker& worker) const {
    if (fused_.bias) {
      std::copy_n(worker.frame.operand<float>(*fused_.bias) + task.first_channel, task.channels(),
                  floats_at(worker.own, bias_at_));
    }
    const bool is_depthwise = cut_.is_depthwise && !meets_an_end(task);
    const auto [rows, columns] = task.box.size;
    // Long rows of whole vectors lose nothing by going one at a time.
    constexpr std::int64_t kLongRow = 48;
    const bool takes_any_pitch =
        is_depthwise || rows == 1 || (columns >= kLongRow && columns % (kVectorFloats / 2) == 0);
    const std::int64_t pitch = takes_any_pitch ? columns : planes_.pitch();
    const bool is_dense = pitch == columns && columns == cut_.result[1];
    const bool writes_in_place = finisher_.only_copies() && (takes_any_pitch || is_dense) &&
                                 rows * columns >= kVectorFloats &&
                                 task.filters % cut_.layout.block == 0;
    const BoxPlanes sums = writes_in_place
                               ? finisher_.destination(worker.frame, task)
                               : BoxPlanes{floats_at(worker.own, sums_at_), sums_stride_, pitch};
    if (is_depthwise) {
      sum_depthwise(task, sums, upcoming(task, 0, writes_in_place, worker), worker);
    }
    for (std::int64_t at = 0; !is_depthwise && at < cut_.layout.channels; at += cut_.layout.run) {
      poll_interrupt();
      sum_run(task, at, sums, upcoming(task, at, writes_in_place, worker), worker);
    }
    if (!writes_in_place) finisher_.run(worker.frame, task, sums, worker.own);
  }

  // Whether `convolve_depthwise` could reach outside the input tensor.
  [[nodiscard]] bool meets_an_end(const BoxTask& task) const {
    static_assert(kDepthwiseOverreach <= kFewestDepthwiseColumns);
    const Window& down = cut_.windows[0];
    const std::int64_t top = task.box.start[0] * down.stride - down.pad_before;
    const std::int64_t bottom = top + (task.box.size[0] - 1) * down.stride + down.size;
    return (first_group(task) == 0 && top <= 0) ||
           (first_group(task) + task.groups == cut_.images * cut_.layout.groups &&
            bottom >= cut_.input[0]);
  }

  void sum_depthwise(const BoxTask& task, const BoxPlanes& sums, std::array<Prefetch, 2> memory,
                     const Worker& worker) const {
    const auto& [down, across] = cut_.windows;
    convolve_depthwise({.channels = task.groups,
                        .weights = worker.filters + cut_.layout.start(task.first_group, 0, 0),
                        .bias = floats_at(worker.own, bias_at_),
                        .bounds = fused_.bounds,
                        .stride = down.stride,
                        .input = input_of(worker.frame, task, 0),
                        .input_rows = cut_.input[0],
                        .input_columns = cut_.input[1],
                        .top = task.box.start[0] * down.stride - down.pad_before,
                        .left = -across.pad_before,
                        .result = sums.data,
                        .channel_stride = sums.channel_stride,
                        .rows = task.box.size[0],
                        .columns = task.box.size[1],
                        .upcoming = memory});
  }

  void sum_run(const BoxTask& task, std::int64_t channel, const BoxPlanes& sums,
               std::array<Prefetch, 2> memory, Worker& worker) const {
    const FilterLayout& layout = cut_.layout;
    const std::int64_t run = layout.run_at(channel);
    const std::int64_t places = planes_.places(task.box.size);
    const float* input = input_of(worker.frame, task, channel);
    const bool reads_in_place = !offsets_in_place_.empty() && places >= kVectorFloats;
    if (reads_in_place) {
      input += task.box.start[0] * cut_.input[1] + task.box.start[1];
    } else {
      float* copy = floats_at(worker.own, input_at_);
      planes_.clear_margins(task.box, cut_.groups * layout.run, copy, worker.margins);
      planes_.fill(task.box, input, task.groups * run, copy);
      input = copy;
    }
    const std::int64_t group_stride =
        run * (reads_in_place ? input_plane() : planes_.channel_floats());
    const float* bias = floats_at(worker.own, bias_at_);
    // Sums that do not have the pitch of the planes are made a row at a time.
    const auto [rows, columns] = task.box.size;
    const std::int64_t calls = sums.row_stride == planes_.pitch() ? 1 : rows;
    for (Prefetch& stretch : memory) {
      stretch.spread_over(task.groups * calls *
                          count_steps(task.filters, layout.block, calls > 1 ? columns : places));
    }
    for (std::int64_t i = 0; i < task.groups; ++i) {
      for (std::int64_t row = 0; row < calls; ++row) {
        sum_filters(
            {.filters =
                 worker.filters + layout.start(task.first_group + i, channel, task.first_filter),
             .blocks = ceil_div(task.filters, layout.block),
             .block = layout.block,
             .offsets = reads_in_place ? offsets_in_place_.data() : offsets_.data(),
             .terms = run * layout.taps,
             .input = input + i * group_stride + row * planes_.pitch(),
             .is_scattered = reads_in_place,
             .bias = channel == 0 ? bias + i * task.filters : nullptr,
             .bounds = channel + run == layout.channels ? fused_.bounds : Bounds(),
             .sums = sums.data + i * task.filters * sums.channel_stride + row * sums.row_stride,
             .sums_stride = sums.channel_stride,
             .places = calls > 1 ? columns : std::max(places, kVectorFloats),
             .upcoming = memory});
      }
    }
  }

  const FusedConvolution& fused_;
  BoxCut cut_;
  InputPlanes planes_;
  std::vector<std::int32_t> offsets_;
  std::vector<std::int32_t> offsets_in_place_;  // Empty if the input must be copied.
  const float* packed_;
  std::int64_t sums_stride_;
  ScratchLayout own_;
  std::int64_t input_at_;
  std::int64_t sums_at_;
  std::int64_t bias_at_;
  BoxFinisher finisher_;
};

class DirectLowering {
 public:
  explicit DirectLowering(const Node& node) : node_(node), fused_(node) {}

  Step plan(const Sizes& sizes, int threads) {
    const Pair plane = plane_of(evaluate(fused_.anchor->result()->shape(), sizes));
    if (plane[0] * plane[1] < kVectorFloats) return {};
    const BoxCut cut(fused_, sizes, threads);
    if (!cut.is_efficient()) return {};
    const DirectConvolution convolution(node_, fused_, sizes, cut, packed(cut.layout));
    return {"direct convolution",
            absl::StrCat("box=", cut.box[0], "x", cut.box[1], " filters=", cut.groups * cut.filters,
                         " threads=", cut.threads),
            convolution.scratch_bytes(), convolution, convolution.held_bytes()};
  }

 private:
  // Null unless the weights are constant.
  const float* packed(const FilterLayout& layout) {
    const Tensor* weights = constant_of(node_.operand(fused_.weights));
    if (weights == nullptr) return nullptr;
    const std::scoped_lock lock(mutex_);
    if (!packed_) {
      const Tensor copy = host_tensor(ElementType::kFloat32, {layout.floats()});
      layout.pack(weights->values<float>().data(), copy.values<float>().data(), 1);
      packed_ = shared_copy(copy);
    }
    return packed_->values<float>().data();
  }

  const Node& node_;
  FusedConvolution fused_;
  std::mutex mutex_;
  std::optional<Tensor> packed_;
};

}  // namespace

bool may_run_directly(const Node& node) {
  const auto* op = node.as<Convolution>();
  if (op == nullptr || op->transposed || op->windows.size() > 2 ||
      node.result()->element() != ElementType::kFloat32 || is_long_convolution(node)) {
    return false;
  }
  constexpr std::int64_t kWidestWindow = 1 << 16;  // No size of its copies can then overflow.
  const auto is_wide = [](const Window& window) { return window.span() > kWidestWindow; };
  if (std::ranges::any_of(op->windows, is_wide)) return false;
  const Shape& shape = node.result()->shape();
  const Dim places = shape.size() == 4 ? shape[2] * shape[3] : shape[2];
  return !places.is_constant() || places.constant() >= kVectorFloats;
}

Lowering lower_direct_convolution(const Node& node) {
  return [lowering = std::make_shared<DirectLowering>(node)](const Sizes& sizes, int threads) {
    return lowering->plan(sizes, threads);
  };
}

}  // namespace fuseline::cpu
