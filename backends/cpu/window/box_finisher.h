// Takes a box of a direct convolution's sums through the rest of its fusion, and into the result.
#pragma once

#include "backends/cpu/lowering.h"
#include "backends/cpu/window/box_cut.h"

namespace fuseline::cpu {

// A box in each of a task's channels.
struct BoxPlanes {
  float* data;
  std::int64_t channel_stride;
  std::int64_t row_stride;
};

class BoxFinisher {
 public:
  // Adds its buffers to `own`.
  BoxFinisher(const Node& node, const FusedConvolution& fused, const Sizes& sizes,
              const BoxCut& cut, ScratchLayout& own);

  void run(const Frame& frame, const BoxTask& task, BoxPlanes sums, std::byte* own) const;

  // Whether `run` only copies the sums to `destination`.
  [[nodiscard]] bool only_copies() const { return !fused_.program && fused_.pool == nullptr; }
  [[nodiscard]] BoxPlanes destination(const Frame& frame, const BoxTask& task) const;
  // The same memory, if it is one stretch of each channel.
  [[nodiscard]] Prefetch written(const Frame& frame, const BoxTask& task) const;

 private:
  // A tensor's strides, which are 0 where it is broadcast.
  struct Layout {
    Layout(const Value* value, const Sizes& sizes);
    // In the task's first channel.
    [[nodiscard]] std::byte* at(std::byte* data, const BoxTask& task, const Box& box) const;

    int element_bytes;
    std::int64_t image, channel, row, column;
  };

  [[nodiscard]] Box pooled(Box box) const;
  // The buffers hold all of these tasks.
  void finish(const Frame& frame, const BoxTask& task, const BoxPlanes& sums, std::byte* own) const;
  void pool(const BoxTask& task, const BoxPlanes& from, const BoxPlanes& to, std::byte* own) const;
  // Writes the result, or else densely to `buffer`.
  void run_program(const Frame& frame, const BoxTask& task, const Box& box, const BoxPlanes& from,
                   float* buffer, std::byte* own) const;

  const FusedConvolution& fused_;
  Pair window_;
  Layout result_;
  std::vector<Layout> operands_;
  std::int64_t channels_at_once_;
  std::int64_t tile_;
  std::int64_t views_at_;
  std::int64_t program_at_;
  std::int64_t spare_at_;    // For use within one stage.
  std::int64_t between_at_;  // For what passes between the program and the pool.
};

}  // namespace fuseline::cpu
