#include "ops/suppression.h"

#include <algorithm>
#include <array>

#include "graph/host_tensor.h"
#include "graph/interrupt.h"

namespace fuseline {
namespace {

struct Box {
  float left, right, top, bottom;

  static Box from(const float* numbers, bool centered) {
    if (centered) {
      return {numbers[0] - numbers[2] / 2, numbers[0] + numbers[2] / 2, numbers[1] - numbers[3] / 2,
              numbers[1] + numbers[3] / 2};
    }
    return {std::min(numbers[1], numbers[3]), std::max(numbers[1], numbers[3]),
            std::min(numbers[0], numbers[2]), std::max(numbers[0], numbers[2])};
  }

  [[nodiscard]] float area() const { return (right - left) * (bottom - top); }
};

// Kept side by side in groups, so that the compiler tests a box against several at once.
class TakenBoxes {
 public:
  [[nodiscard]] std::int64_t count() const { return count_; }

  void clear() {
    groups_.clear();
    count_ = 0;
  }

  void add(const Box& box) {
    const std::size_t i = count_++ % kGroup;
    Group& group = i == 0 ? groups_.emplace_back() : groups_.back();
    group.left[i] = box.left;
    group.right[i] = box.right;
    group.top[i] = box.top;
    group.bottom[i] = box.bottom;
    group.area[i] = box.area();
  }

  [[nodiscard]] bool overlap(const Box box, float most) const {
    for (const Group& g : groups_) {
      int overlaps = 0;
      for (std::size_t i = 0; i < kGroup; ++i) {
        const float width = lesser(box.right, g.right[i]) - greater(box.left, g.left[i]);
        const float height = lesser(box.bottom, g.bottom[i]) - greater(box.top, g.top[i]);
        const float share = width * height / (box.area() + g.area[i] - width * height);
        overlaps |= int{width > 0} & int{height > 0} & int{share > most};
      }
      if (overlaps != 0) return true;
    }
    return false;
  }

 private:
  static constexpr std::size_t kGroup = 32;

  // A place that is not in use holds an empty box, which overlaps none.
  struct Group {
    std::array<float, kGroup> left, right, top, bottom, area;
  };

  // By value: the references of std::min and std::max keep the loop from being vectorized.
  static float lesser(float a, float b) { return b < a ? b : a; }
  static float greater(float a, float b) { return a < b ? b : a; }

  std::vector<Group> groups_;
  std::int64_t count_ = 0;
};

}  // namespace

std::string SuppressOverlaps::attributes() const {
  return absl::StrCat("most=", most_per_class.to_string(), centered ? " centered" : "");
}

Types SuppressOverlaps::infer(const Types& operands) const {
  require_operand_count(operands, 4);
  const Shape& boxes = operands[0].shape;
  const Shape& scores = operands[1].shape;
  if (boxes.size() != 3 || scores.size() != 3) {
    invalid("expected boxes and scores of 3 axes, got ", to_string(boxes), " and ",
            to_string(scores));
  }
  for (const Type& operand : operands) require_same_element(operand, {ElementType::kFloat32});
  require_equal(boxes[2], 4, "the numbers that make a box");
  require_equal(boxes[0], scores[0], "the batch sizes of boxes and scores");
  require_equal(boxes[1], scores[2], "the counts of boxes and of scores");
  return {{ElementType::kInt64, {scores[0] * scores[1] * most_per_class}},
          {ElementType::kInt64, {}}};
}

void SuppressOverlaps::evaluate(const Evaluation& evaluation) const {
  const Extents& shape = evaluation.operands[1].shape();
  const auto* boxes = static_cast<const float*>(evaluation.operands[0].data());
  const auto* scores = static_cast<const float*>(evaluation.operands[1].data());
  const auto most_overlap = static_cast<float>(real_at(evaluation.operands[2], 0));
  const auto least_score = static_cast<float>(real_at(evaluation.operands[3], 0));
  const std::int64_t most = most_per_class.evaluate(evaluation.sizes);
  const std::span<std::int64_t> offsets = evaluation.results[0].values<std::int64_t>();
  std::ranges::fill(offsets, 0);
  // The top of the heap is the first of the highest scores.
  const auto comes_later = [&](std::int64_t a, std::int64_t b) {
    return scores[a] < scores[b] || (scores[a] == scores[b] && a > b);
  };
  std::int64_t count = 0;
  Extents heap;
  TakenBoxes taken;
  for (std::int64_t row = 0; most > 0 && row < shape[0] * shape[1]; ++row) {
    heap.clear();
    taken.clear();
    for (std::int64_t at = row * shape[2]; at < (row + 1) * shape[2]; ++at) {
      if (scores[at] > least_score) heap.push_back(at);
    }
    std::ranges::make_heap(heap, comes_later);
    for (; !heap.empty() && taken.count() < most; heap.pop_back()) {
      poll_interrupt();
      std::ranges::pop_heap(heap, comes_later);
      const std::int64_t index = row / shape[1] * shape[2] + heap.back() % shape[2];
      const Box box = Box::from(boxes + 4 * index, centered);
      if (taken.overlap(box, most_overlap)) continue;
      taken.add(box);
      offsets[count++] = heap.back();
    }
  }
  set_integer(evaluation.results[1], 0, count);
}

}  // namespace fuseline
