#include "ops/selection.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "graph/host_tensor.h"
#include "graph/interrupt.h"

namespace fuseline {
namespace {

// A vector of int64 results, cleared.
std::span<std::int64_t> cleared_result(const Evaluation& evaluation, int index) {
  const Tensor& result = evaluation.results[index];
  const std::span elements(static_cast<std::int64_t*>(result.data()), result.size());
  std::ranges::fill(elements, 0);
  return elements;
}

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

  [[nodiscard]] bool overlaps(const Box& other, float most) const {
    const Box both = {std::max(left, other.left), std::min(right, other.right),
                      std::max(top, other.top), std::min(bottom, other.bottom)};
    return both.left < both.right && both.top < both.bottom &&
           both.area() / (area() + other.area() - both.area()) > most;
  }
};

// Integers that are ordered as the elements are.
Extents sort_keys(const Tensor& tensor) {
  constexpr std::int64_t kSignBit = std::numeric_limits<std::int64_t>::min();
  Extents keys(tensor.size());
  for (std::int64_t i = 0; i < tensor.size(); ++i) {
    if (!is_real(tensor.type())) {
      keys[i] = integer_at(tensor, i) ^ (tensor.type() == ElementType::kUInt64 ? kSignBit : 0);
      continue;
    }
    const double real = real_at(tensor, i);
    const auto magnitude = std::bit_cast<std::int64_t>(std::fabs(real));
    keys[i] = std::isnan(real) ? ~kSignBit : real < 0 ? -magnitude : magnitude;
  }
  return keys;
}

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
  const std::span<std::int64_t> offsets = cleared_result(evaluation, 0);
  // The top of the heap is the first of the highest scores.
  const auto comes_later = [&](std::int64_t a, std::int64_t b) {
    return scores[a] < scores[b] || (scores[a] == scores[b] && a > b);
  };
  std::int64_t count = 0;
  Extents heap;
  std::vector<Box> taken;
  for (std::int64_t row = 0; most > 0 && row < shape[0] * shape[1]; ++row) {
    heap.clear();
    taken.clear();
    for (std::int64_t at = row * shape[2]; at < (row + 1) * shape[2]; ++at) {
      if (scores[at] > least_score) heap.push_back(at);
    }
    std::ranges::make_heap(heap, comes_later);
    for (; !heap.empty() && std::ssize(taken) < most; heap.pop_back()) {
      poll_interrupt();
      std::ranges::pop_heap(heap, comes_later);
      const std::int64_t index = row / shape[1] * shape[2] + heap.back() % shape[2];
      const Box box = Box::from(boxes + 4 * index, centered);
      const auto hides = [&](const Box& other) { return box.overlaps(other, most_overlap); };
      if (std::ranges::any_of(taken, hides)) continue;
      taken.push_back(box);
      offsets[count++] = heap.back();
    }
  }
  set_integer(evaluation.results[1], 0, count);
}

Types DistinctRows::infer(const Types& operands) {
  require_operand_count(operands, 1);
  require_equal(operands[0].rank(), 2, "ranks");
  const Type vector = {ElementType::kInt64, {operands[0].shape[0]}};
  return {vector, vector, vector, {ElementType::kInt64, {}}};
}

void DistinctRows::evaluate(const Evaluation& evaluation) const {
  const Extents keys = sort_keys(evaluation.operands[0]);
  const Extents& shape = evaluation.operands[0].shape();
  const auto precedes = [&](std::int64_t a, std::int64_t b) {
    const auto row = [&](std::int64_t at) {
      return std::span(keys).subspan(at * shape[1], shape[1]);
    };
    return std::ranges::lexicographical_compare(row(a), row(b));
  };
  Extents order(shape[0]);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, precedes);
  std::vector<std::span<const std::int64_t>> groups;  // Of equal rows, the earliest first.
  for (auto first = order.begin(), end = first; first != order.end(); first = end) {
    end = std::find_if(first, order.end(), std::bind_front(precedes, *first));
    std::iter_swap(first, std::min_element(first, end));
    groups.emplace_back(first, end);
  }
  if (!sorted) std::ranges::sort(groups, {}, [](const auto& group) { return group.front(); });

  const std::span<std::int64_t> firsts = cleared_result(evaluation, 0);
  const std::span<std::int64_t> group_of_row = cleared_result(evaluation, 1);
  const std::span<std::int64_t> counts = cleared_result(evaluation, 2);
  for (std::int64_t i = 0; i < std::ssize(groups); ++i) {
    firsts[i] = groups[i].front();
    counts[i] = std::ssize(groups[i]);
    for (const std::int64_t row : groups[i]) group_of_row[row] = i;
  }
  set_integer(evaluation.results[3], 0, std::ssize(groups));
}

}  // namespace fuseline
