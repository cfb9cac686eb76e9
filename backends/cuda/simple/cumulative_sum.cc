#include "backends/cuda/simple/cumulative_sum.h"

#include <algorithm>
#include <bit>

#include "backends/cuda/dispatch.h"
#include "backends/cuda/plan/divisor.h"
#include "backends/cuda/simple/simple_kernel.h"
#include "ops/movement.h"
#include "passes/passes.h"

namespace fuseline::cuda {
namespace {

RowParts parts_for_scan(RowExtents rows) { return {rows, rows.length}; }

class CumulativeSumLowering final : public Lowering {
 public:
  explicit CumulativeSumLowering(const Node& node) : node_(node), scan_(node.result()->element()) {}

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    return {scan_.kernel()};
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    return RowScan::scratch_bytes(row_extents(node_.result(), sizes));
  }

  void plan(const NodePlanner& planner) const override {
    const Location scratch = scratch_bytes(planner.sizes) > 0 ? planner.scratch() : Location();
    planner.add_all(scan_.launches(row_extents(node_.result(), planner.sizes), planner.operand(0),
                                   planner.result(0), scratch));
  }

 private:
  const Node& node_;
  RowScan scan_;
};

class ColumnScanLowering final : public OneKernelLowering {
 public:
  using OneKernelLowering::OneKernelLowering;

  void plan(const NodePlanner& planner) const override {
    const Value* back = fusion_body(planner.node, kColumnScanFusion)->outputs()[0];
    const int axis = inverse_permutation(back->defined_by<Transpose>()->permutation).back();
    const Extents shape = extents_of(back, planner.sizes);
    const std::int64_t columns = element_count(shape) / shape[axis];
    planner.add(launch_of_threads(kernel(), columns,
                                  {planner.operand(0), planner.result(0), columns, shape[axis],
                                   pack_divisors({dense_strides(shape)[axis]})}));
  }
};

}  // namespace

RowExtents row_extents(const Value* value, const Sizes& sizes) {
  const Extents shape = extents_of(value, sizes);
  return {element_count(std::span(shape).first(shape.size() - 1)), shape.back()};
}

RowParts::RowParts(RowExtents rows, std::int64_t longest) {
  constexpr std::int64_t kEnoughWarps = 4096;
  constexpr std::int64_t kShortestPart = 1024;
  constexpr std::int64_t kLaneBatch = 8;
  constexpr std::int64_t kWarp = 32;
  const std::int64_t wanted = ceil_div(rows.length, ceil_div(kEnoughWarps, rows.count));
  length = std::min(round_up(std::max(wanted, kShortestPart), kLaneBatch * kWarp), longest);
  length = std::min(length, rows.length);
  count = ceil_div(rows.length, length);
  // Fewer lanes take fewer shuffles, but a load should still use whole sectors.
  const auto batches = static_cast<std::uint64_t>(ceil_div(length, kLaneBatch / 2));
  lanes = static_cast<std::int32_t>(std::bit_ceil(std::min<std::uint64_t>(batches, kWarp)));
}

RowScan::RowScan(ElementType type)
    : kernel_(configured_kernel("cumulative_sum", declare_type("Element", type))) {}

std::int64_t RowScan::scratch_bytes(RowExtents rows) {
  const RowParts parts = parts_for_scan(rows);
  return parts.count > 1 ? rows.count * parts.count * size_of(ElementType::kInt64) : 0;
}

std::vector<KernelLaunch> RowScan::launches(RowExtents rows, Location from, Location to,
                                            Location scratch) const {
  const RowParts parts = parts_for_scan(rows);
  std::vector<KernelLaunch> all;
  for (const std::int32_t only_adds_up : {1, 0}) {
    if (only_adds_up == 1 && parts.count == 1) continue;
    all.push_back(
        launch_of_threads(kernel_, rows.count * parts.count * parts.lanes,
                          {from, to, scratch, rows.count, rows.length, pack_divisors({parts.count}),
                           parts.length, parts.lanes, only_adds_up},
                          128));
  }
  return all;
}

std::unique_ptr<Lowering> lower_cumulative_sum(const Node& node) {
  return std::make_unique<CumulativeSumLowering>(node);
}

std::unique_ptr<Lowering> lower_column_scan(const Node& node) {
  return std::make_unique<ColumnScanLowering>(
      configured_kernel("column_scan", declare_type("Element", node.result()->element())));
}

}  // namespace fuseline::cuda
