#include "backends/cpu/window/box_cut.h"

#include <algorithm>

#include "backends/cpu/kernels/depthwise.h"
#include "backends/cpu/kernels/panel.h"
#include "backends/cpu/threads/parallel.h"

namespace fuseline::cpu {
namespace {

// In floats. A task's sums, its input and a run of its weights share the second-level cache.
constexpr std::int64_t kBoxBufferFloats = 32 << 10;
constexpr std::int64_t kLargestBox = 3072;
constexpr std::int64_t kSmallestBox = 96;
constexpr std::int64_t kMostTaskFilters = 128;

std::array<Window, 2> plane_windows(const std::vector<Window>& windows) {
  return {windows.size() == 2 ? windows[0] : Window(), windows.back()};
}

// The size of even parts of at most about `most`, in whole units.
std::int64_t even_part(std::int64_t extent, std::int64_t most, std::int64_t unit) {
  const std::int64_t units = ceil_div(extent, unit);
  const std::int64_t parts = ceil_div(units, std::max<std::int64_t>(most / unit, 1));
  return std::min(extent, ceil_div(units, parts) * unit);
}

}  // namespace

BoxCut::BoxCut(const FusedConvolution& fused, const Sizes& sizes, int available)
    : windows(plane_windows(fused.anchor->as<Convolution>()->windows)),
      input(plane_of(evaluate(fused.anchor->operand(0)->shape(), sizes))),
      result(plane_of(evaluate(fused.anchor->result()->shape(), sizes))),
      pooled{1, 1},
      images(fused.anchor->result()->shape()[0].evaluate(sizes)),
      layout(evaluate(fused.anchor->operand(1)->shape(), sizes),
             fused.anchor->as<Convolution>()->groups),
      filters(even_part(layout.filters, kMostTaskFilters, layout.block)) {
  is_pointwise = std::ranges::all_of(windows, [](const Window& w) {
    return w.size == 1 && w.stride == 1 && w.pad_before == 0 && w.pad_after == 0;
  });
  is_depthwise = layout.channels == 1 && layout.filters == 1 &&
                 result[1] >= kFewestDepthwiseColumns && result[1] <= kLargestBox &&
                 std::ranges::all_of(windows, [&](const Window& w) {
                   return w.size == 3 && w.dilation == 1 && w.stride == windows[0].stride &&
                          w.stride <= 2 && std::max(w.pad_before, w.pad_after) <= 1;
                 });
  if (fused.pool != nullptr) {
    const auto [down, across] = plane_windows(fused.pool->windows);
    pooled = {down.size, across.size};
    result[0] -= result[0] % pooled[0];
  } else if (is_pointwise) {
    input = result = {1, result[0] * result[1]};
  }
  threads = threads_for(work(), available);

  std::int64_t places = std::min(kLargestBox, kBoxBufferFloats / filters);
  fit_box(places);
  const std::int64_t most_input = is_pointwise ? kBoxBufferFloats / 2 : 2 * kBoxBufferFloats;
  while (places > kSmallestBox && layout.run * planes().channel_floats() > most_input) {
    fit_box(places /= 2);
  }
  if (layout.run == layout.channels && filters == layout.filters) {
    const std::int64_t floats =
        std::max(layout.channels * planes().channel_floats(), filters * planes().places(box));
    groups = even_part(layout.groups, kLargestBox / floats, 1);
  }
  if (threads > 1) share_out();
}

std::int64_t BoxCut::tasks() const {
  return images * ceil_div(layout.groups, groups) * ceil_div(result[0], box[0]) *
         ceil_div(result[1], box[1]) * ceil_div(layout.filters, filters);
}

BoxTask BoxCut::task(std::int64_t index) const {
  const auto take = [&](std::int64_t extent, std::int64_t most) {
    if (extent == most) return Pair{0, most};
    const std::int64_t parts = ceil_div(extent, most);
    const std::int64_t first = std::exchange(index, index / parts) % parts * most;
    return Pair{first, std::min(most, extent - first)};
  };
  const auto [first_filter, filter_count] = take(layout.filters, filters);
  const auto [left, columns] = take(result[1], box[1]);
  const auto [top, rows] = take(result[0], box[0]);
  const auto [first_group, group_count] = take(layout.groups, groups);
  return {.image = index,
          .box = {{top, left}, {rows, columns}},
          .first_group = first_group,
          .groups = group_count,
          .first_filter = first_filter,
          .filters = filter_count,
          .first_channel = first_group * layout.filters + first_filter};
}

bool BoxCut::is_efficient() const {
  constexpr double kLargeWork = 2e7;
  constexpr std::int64_t kMostInputFloats = 1 << 20;
  const InputPlanes copy = planes();
  const std::int64_t places = round_up(copy.places(box), kVectorFloats / 2);
  const double most_waste = layout.block > 1 && work() > kLargeWork ? 1.4 : 3;
  return static_cast<double>(places) <= most_waste * static_cast<double>(box[0] * box[1]) &&
         copy.channel_floats() <= 4 * layout.taps * places &&
         copy.buffer_floats(layout.run) <= kMostInputFloats;
}

double BoxCut::work() const {
  return (static_cast<double>(layout.channels * layout.taps) + 8 * kElementWork) *
         static_cast<double>(images * layout.groups * layout.filters * result[0] * result[1]);
}

void BoxCut::fit_box(std::int64_t places) {
  // Few filters cannot pay for copying the same rows many times.
  const std::int64_t fewest_rows = std::min(result[0], std::max(pooled[0], 8 / filters));
  // A part of a long row is whole strips of `sum_filters`.
  const std::int64_t unit = result[0] == 1 ? 3 * kVectorFloats : kVectorFloats / 2;
  box[1] = is_depthwise ? result[1]
                        : even_part(result[1], std::max(places / fewest_rows, kSmallestBox),
                                    pooled[1] * unit);
  box[0] = even_part(result[0], std::max(places / box[1], fewest_rows), pooled[0]);
}

// Cuts the longer side of a task until every thread has a few.
void BoxCut::share_out() {
  constexpr std::int64_t kFewestFilters = 16;
  for (std::int64_t before = 0; before < tasks() && tasks() < std::int64_t{4} * threads;) {
    before = tasks();
    const std::int64_t places = box[0] * box[1];
    if (groups > 1) {
      groups = ceil_div(groups, 2);
    } else if (places >= 2 * std::max(filters, kSmallestBox)) {
      fit_box(ceil_div(places, 2));
    } else if (filters > kFewestFilters) {
      filters = round_up(ceil_div(filters, 2), layout.block);
    }
  }
}

}  // namespace fuseline::cpu
