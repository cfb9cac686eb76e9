#include "backends/cpu/window/box_finisher.h"

#include <algorithm>

#include "backends/cpu/kernels/pool_taps.h"
#include "graph/host_tensor.h"

namespace fuseline::cpu {
namespace {

BoxPlanes dense_planes(float* data, const Pair& size) { return {data, size[0] * size[1], size[1]}; }

void copy_planes(const BoxPlanes& from, const BoxPlanes& to, std::int64_t channels,
                 const Pair& size) {
  for (std::int64_t i = 0; i < channels; ++i) {
    copy_view(sizeof(float), {from.data + i * from.channel_stride, from.row_stride},
              {to.data + i * to.channel_stride, to.row_stride}, size[0], size[1]);
  }
}

}  // namespace

BoxFinisher::Layout::Layout(const Value* value, const Sizes& sizes)
    : element_bytes(size_of(value->element())) {
  const Extents strides = broadcast_strides(evaluate(value->shape(), sizes));
  image = strides[0];
  channel = strides[1];
  row = strides.size() == 4 ? strides[2] : 0;
  // A plane of one column is dense all the same.
  column = std::max(strides.back(), std::min<std::int64_t>(row, 1));
}

std::byte* BoxFinisher::Layout::at(std::byte* data, const BoxTask& task, const Box& box) const {
  return data + element_bytes * (task.image * image + task.first_channel * channel +
                                 box.start[0] * row + box.start[1] * column);
}

BoxFinisher::BoxFinisher(const Node& node, const FusedConvolution& fused, const Sizes& sizes,
                         const BoxCut& cut, ScratchLayout& own)
    : fused_(fused), window_(cut.pooled), result_(node.result(), sizes) {
  for (const int operand : fused.operands) operands_.emplace_back(node.operand(operand), sizes);
  // Small boxes go through the program several at a time, each as one row of a tile.
  constexpr std::int64_t kSmallBox = 256;
  constexpr std::int64_t kTile = 2048;
  const Pair seen = fused.program && !fused.pools_first ? cut.box : pooled({{}, cut.box}).size;
  const std::int64_t places = std::max<std::int64_t>(seen[0] * seen[1], 1);
  const bool is_one_stretch = cut.box[0] == 1 || cut.box[1] == cut.result[1];
  channels_at_once_ = is_one_stretch && places <= kSmallBox ? kTile / places : 1;
  tile_ = channels_at_once_ * places;
  if (!fused.program) channels_at_once_ = cut.groups * cut.filters;
  views_at_ = own.add_array<View>(std::ssize(operands_) + 2);
  program_at_ = own.add(fused.program ? fused.program->memory_bytes(tile_) : 0);
  spare_at_ = own.add_floats(std::max(tile_, cut.box[0] * cut.box[1]));
  between_at_ = own.add_floats(tile_);
}

void BoxFinisher::run(const Frame& frame, const BoxTask& task, BoxPlanes sums,
                      std::byte* own) const {
  for (std::int64_t done = 0; done < task.channels(); done += channels_at_once_) {
    BoxTask part = task;
    part.first_channel += done;
    part.groups = 1;
    part.filters = std::min(channels_at_once_, task.channels() - done);
    finish(frame, part, sums, own);
    sums.data += part.filters * sums.channel_stride;
  }
}

BoxPlanes BoxFinisher::destination(const Frame& frame, const BoxTask& task) const {
  return {reinterpret_cast<float*>(result_.at(frame.result(), task, pooled(task.box))),
          result_.channel, result_.row};
}

Prefetch BoxFinisher::written(const Frame& frame, const BoxTask& task) const {
  const Box box = pooled(task.box);
  if (box.size[0] > 1 && box.size[1] != result_.row) return {};
  return {result_.at(frame.result(), task, box), task.channels(),
          box.size[0] * box.size[1] * result_.element_bytes,
          result_.channel * result_.element_bytes};
}

Box BoxFinisher::pooled(Box box) const {
  for (int i = 0; i < 2 && fused_.pool != nullptr; ++i) {
    box.start[i] /= window_[i];
    box.size[i] /= window_[i];
  }
  return box;
}

void BoxFinisher::finish(const Frame& frame, const BoxTask& task, const BoxPlanes& sums,
                         std::byte* own) const {
  float* between = floats_at(own, between_at_);
  if (only_copies()) {
    copy_planes(sums, destination(frame, task), task.channels(), task.box.size);
  } else if (fused_.pool == nullptr) {
    run_program(frame, task, task.box, sums, nullptr, own);
  } else if (!fused_.program) {
    pool(task, sums, destination(frame, task), own);
  } else if (fused_.pools_first) {
    const Box box = pooled(task.box);
    pool(task, sums, dense_planes(between, box.size), own);
    run_program(frame, task, box, dense_planes(between, box.size), nullptr, own);
  } else {
    run_program(frame, task, task.box, sums, between, own);
    pool(task, dense_planes(between, task.box.size), destination(frame, task), own);
  }
}

void BoxFinisher::run_program(const Frame& frame, const BoxTask& task, const Box& box,
                              const BoxPlanes& from, float* buffer, std::byte* own) const {
  const auto [rows, columns] = box.size;
  if (columns == 0) return;
  const bool is_by_channels = task.channels() > 1;
  const std::int64_t width = is_by_channels ? rows * columns : columns;
  const auto view_of = [&](const Layout& layout, std::byte* data) {
    return View{layout.at(data, task, box), is_by_channels ? layout.channel : layout.row,
                layout.column};
  };
  auto* views = reinterpret_cast<View*>(own + views_at_);
  views[0] = {from.data, is_by_channels ? from.channel_stride : from.row_stride};
  if (is_by_channels && rows > 1 && from.row_stride != columns) {
    float* spare = floats_at(own, spare_at_);
    copy_planes(from, dense_planes(spare, box.size), task.channels(), box.size);
    views[0] = {spare, width};
  }
  views[1] = buffer != nullptr ? View{buffer, width} : view_of(result_, frame.result());
  for (std::size_t i = 0; i < operands_.size(); ++i) {
    views[i + 2] = view_of(operands_[i], frame.operand(fused_.operands[i]));
  }
  TileProgram::Runner(*fused_.program, own + program_at_, tile_)
      .run(views, is_by_channels ? task.channels() : rows, width);
}

void BoxFinisher::pool(const BoxTask& task, const BoxPlanes& from, const BoxPlanes& to,
                       std::byte* own) const {
  const auto [down, across] = window_;
  const auto [rows, columns] = pooled(task.box).size;
  const bool is_max = fused_.pool->kind == PoolKind::kMax;
  const std::int64_t width = columns * across;
  float* lines = floats_at(own, spare_at_);
  for (std::int64_t i = 0; i < task.channels(); ++i) {
    const float* plane = from.data + i * from.channel_stride;
    if (down > 1) {
      pool_taps({is_max, 1 / static_cast<float>(down), down, from.row_stride, plane,
                 down * from.row_stride, 1, lines, width, rows, width});
    }
    pool_taps({is_max, 1 / static_cast<float>(across), across, 1, down > 1 ? lines : plane,
               down > 1 ? width : from.row_stride, across, to.data + i * to.channel_stride,
               to.row_stride, rows, columns});
  }
}

}  // namespace fuseline::cpu
