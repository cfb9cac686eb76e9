#include "ops/indexing.h"
#include "backends/cuda/dispatch.h"
#include "backends/cuda/simple/simple_kernel.h"
#include "graph/host_tensor.h"
#include "ops/pointwise.h"

namespace fuseline::cuda {
namespace {

constexpr const char* kIndexOutOfRange = "an index is out of range";

std::string declare_indexed_elements(const Node& node) {
  return declare_type("Element", node.operand(0)->element()) +
         declare_type("Index", node.operand(1)->element()) +
         declare_axis_capacity(axis_capacity(node.operand(0)->rank()));
}

// The argument for IndexedElements in kernels/indexed_elements.cuh.
Extents pack_indexed_elements(const NodePlanner& planner, int axis, const Extents& elements) {
  const Extents data = extents_of(planner.node.operand(0), planner.sizes);
  const Extents data_strides = dense_strides(data);
  const Extents index_strides =
      broadcast_strides(extents_of(planner.node.operand(1), planner.sizes));
  const int rank = static_cast<int>(data.size());
  std::vector<PairedAxis> axes(rank);
  for (int i = 0; i < rank; ++i) {
    axes[i] = {elements[i], i == axis ? 0 : data_strides[i], index_strides[i]};
  }
  Extents packed = pack_paired_axes(axes, axis_capacity(rank));
  packed.insert(packed.begin(), {element_count(elements), data[axis], data_strides[axis]});
  return packed;
}

class GatherLowering final : public OneKernelLowering {
 public:
  using OneKernelLowering::OneKernelLowering;

  void plan(const NodePlanner& planner) const override {
    const Extents result = extents_of(planner.node.result(), planner.sizes);
    planner.add(
        launch_of_threads(kernel(), element_count(result),
                          {planner.operand(0), planner.operand(1), planner.result(0),
                           pack_indexed_elements(planner, planner.node.as<Gather>()->axis, result),
                           Alarm(planner.node, kIndexOutOfRange)}));
  }
};

std::string declare_combine(ScatterKind kind) {
  const PointwiseKind function = kind == ScatterKind::kMul   ? PointwiseKind::kMul
                                 : kind == ScatterKind::kMin ? PointwiseKind::kMin
                                 : kind == ScatterKind::kMax ? PointwiseKind::kMax
                                                             : PointwiseKind::kAdd;
  return absl::StrCat(declare_flag("kReplaces", kind == ScatterKind::kReplace),
                      declare_flag("kAdds", kind == ScatterKind::kAdd),
                      "template <class T> T combine(T a, T b) { return scalar::",
                      scalar_function_name(function), "(a, b); }\n");
}

// Updates meet one at a time, so in their own type a sum stalls: in float16, at 2048 ones.
ElementType scatter_accumulator(const Node& node) {
  const ScatterKind kind = node.as<Scatter>()->kind;
  const ElementType type = node.result()->element();
  if (!is_real(type) || (kind != ScatterKind::kAdd && kind != ScatterKind::kMul)) return type;
  return is_half(type) ? ElementType::kFloat32 : ElementType::kFloat64;
}

std::shared_ptr<const Kernel> conversion_kernel(ElementType from, ElementType to) {
  return configured_kernel("convert", declare_type("From", from) + declare_type("To", to));
}

class ScatterLowering final : public Lowering {
 public:
  explicit ScatterLowering(const Node& node)
      : node_(node),
        accumulator_(scatter_accumulator(node)),
        scatter_(configured_kernel("scatter", declare_indexed_elements(node) +
                                                  declare_type("Accumulator", accumulator_) +
                                                  declare_combine(node.as<Scatter>()->kind))),
        widen_(conversion_kernel(node.result()->element(), accumulator_)),
        narrow_(conversion_kernel(accumulator_, node.result()->element())) {}

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    return widens() ? std::vector{widen_, scatter_, narrow_} : std::vector{scatter_};
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    return widens() ? Type{accumulator_, node_.result()->shape()}.bytes().evaluate(sizes) : 0;
  }

  void plan(const NodePlanner& planner) const override {
    const std::int64_t count = element_count(extents_of(node_.result(), planner.sizes));
    if (widens()) {
      planner.add(launch_of_threads(widen_, count, {planner.operand(0), planner.scratch(), count}));
      plan_updates(planner, planner.scratch());
      planner.add(launch_of_threads(narrow_, count, {planner.scratch(), planner.result(0), count}));
    } else {
      planner.add(MemoryCopy{planner.operand(0), planner.result(0), count * size_of(accumulator_)});
      plan_updates(planner, planner.result(0));
    }
  }

 private:
  [[nodiscard]] bool widens() const { return accumulator_ != node_.result()->element(); }

  void plan_updates(const NodePlanner& planner, const Location& into) const {
    const Extents updates = extents_of(node_.operand(2), planner.sizes);
    if (element_count(updates) == 0) return;
    planner.add(
        launch_of_threads(scatter_, element_count(updates),
                          {planner.operand(2), planner.operand(1), into,
                           pack_indexed_elements(planner, node_.as<Scatter>()->axis, updates),
                           Alarm(node_, kIndexOutOfRange)}));
  }

  const Node& node_;
  ElementType accumulator_;
  std::shared_ptr<const Kernel> scatter_;
  std::shared_ptr<const Kernel> widen_;
  std::shared_ptr<const Kernel> narrow_;
};

struct RowExtents {
  std::int64_t count;
  std::int64_t length;
};

RowExtents row_extents(const Value* value, const Sizes& sizes) {
  const Extents shape = extents_of(value, sizes);
  return {element_count(std::span(shape).first(shape.size() - 1)), shape.back()};
}

class TopKLowering final : public OneKernelLowering {
 public:
  TopKLowering(const Node& node, std::shared_ptr<const Kernel> kernel)
      : OneKernelLowering(std::move(kernel)), node_(node) {}

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    if (!sorts(sizes)) return 0;
    return element_count(extents_of(node_.operand(0), sizes)) * size_of(ElementType::kInt64);
  }

  void plan(const NodePlanner& planner) const override {
    const auto [rows, length] = row_extents(node_.operand(0), planner.sizes);
    const bool sorted = sorts(planner.sizes);
    planner.add(launch_of_rows(kernel(), rows, length,
                               {planner.operand(0), planner.result(0), planner.result(1),
                                sorted ? planner.scratch() : Location(), rows, length,
                                count(planner.sizes), std::int32_t{sorted}}));
  }

 private:
  static constexpr std::int64_t kMostSelected = 64;

  [[nodiscard]] std::int64_t count(const Sizes& sizes) const {
    return node_.as<TopK>()->count.evaluate(sizes);
  }
  [[nodiscard]] bool sorts(const Sizes& sizes) const { return count(sizes) > kMostSelected; }

  const Node& node_;
};

class CumulativeSumLowering final : public OneKernelLowering {
 public:
  using OneKernelLowering::OneKernelLowering;

  void plan(const NodePlanner& planner) const override {
    const auto [rows, length] = row_extents(planner.node.result(), planner.sizes);
    planner.add(launch_of_rows(kernel(), rows, length,
                               {planner.operand(0), planner.result(0), rows, length}));
  }
};

}  // namespace

std::unique_ptr<Lowering> lower_gather(const Node& node) {
  return std::make_unique<GatherLowering>(
      configured_kernel("gather", declare_indexed_elements(node)));
}

std::unique_ptr<Lowering> lower_scatter(const Node& node) {
  return std::make_unique<ScatterLowering>(node);
}

std::unique_ptr<Lowering> lower_top_k(const Node& node) {
  return std::make_unique<TopKLowering>(
      node, configured_kernel("top_k", declare_type("Element", node.operand(0)->element()) +
                                           declare_flag("kLargest", node.as<TopK>()->largest)));
}

std::unique_ptr<Lowering> lower_cumulative_sum(const Node& node) {
  return std::make_unique<CumulativeSumLowering>(
      configured_kernel("cumulative_sum", declare_type("Element", node.result()->element())));
}

}  // namespace fuseline::cuda
