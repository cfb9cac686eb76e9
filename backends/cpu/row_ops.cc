// Normalize and Softmax on their own.
#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/lowering.h"
#include "backends/cpu/parallel.h"

namespace fuseline::cpu {
namespace {

template <class RowOp>
Lowering lower_rows(const RowOp& op, const Shape& shape, int available) {
  return [&op, &shape, available](const Sizes& sizes) -> Step {
    const Extents extents = evaluate(shape, sizes);
    const std::int64_t width = extents.back();
    const std::int64_t rows = element_count(extents) / width;
    const int threads = threads_for(6 * kElementWork * element_count(extents), available);
    return {"rows", absl::StrCat(rows, "x", width, " threads=", threads), 0,
            [&op, rows, width, threads](const Frame& frame) {
              parallel_for(threads, rows, [&](int, std::int64_t first, std::int64_t last) {
                transform_rows(op, frame.operand<float>(0) + first * width,
                               frame.result<float>() + first * width, last - first, width);
              });
            }};
  };
}

}  // namespace

Lowering lower_row_op(const Node& node, int threads) {
  const Shape& shape = node.result()->shape();
  if (const auto* normalize = node.as<Normalize>()) return lower_rows(*normalize, shape, threads);
  return lower_rows(*node.as<Softmax>(), shape, threads);
}

}  // namespace fuseline::cpu
