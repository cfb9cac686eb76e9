#include "ops/indexing.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "backends/cuda/dispatch.h"
#include "backends/cuda/plan/divisor.h"
#include "backends/cuda/simple/simple_kernel.h"
#include "graph/host_tensor.h"
#include "ops/pointwise.h"

namespace fuseline::cuda {
namespace {

constexpr const char* kIndexOutOfRange = "an index is out of range";

constexpr std::int64_t kIndexedByAThread = 4;  // Of kernels/indexed_elements.cuh.

std::string declare_indices(const Node& node) {
  return declare_type("Index", node.operand(1)->element()) +
         declare_axis_capacity(axis_capacity(node.operand(0)->rank()));
}

// The elements that a node gathers or scatters: IndexedElements in kernels/indexed_elements.cuh.
struct IndexedElements {
  IndexedElements(const NodePlanner& planner, int axis, const Extents& elements)
      : count(element_count(elements)) {
    const Extents data = extents_of(planner.node.operand(0), planner.sizes);
    const Extents data_strides = dense_strides(data);
    const Extents index_strides =
        broadcast_strides(extents_of(planner.node.operand(1), planner.sizes));
    std::vector<PairedAxis> all(data.size());
    for (int i = 0; i < std::ssize(all); ++i) {
      all[i] = {elements[i], i == axis ? 0 : data_strides[i], index_strides[i]};
    }
    is_small = std::max(count, element_count(data)) <= std::numeric_limits<std::int32_t>::max();
    extent = data[axis];
    stride = data_strides[axis];
    axes = merge_paired_axes(all);
  }

  // Makes one element of each run of up to `most` that shares an index, and returns its length.
  std::int64_t join_runs(std::int64_t most) {
    if (axes[0].first != 1 || axes[0].second != 0) return 1;
    std::int64_t run = std::gcd(std::gcd(most, axes[0].extent), stride);
    for (const PairedAxis& outer : std::span(axes).subspan(1)) run = std::gcd(run, outer.first);
    for (PairedAxis& outer : std::span(axes).subspan(1)) outer.first /= run;
    for (std::int64_t* size : {&count, &stride, &axes[0].extent}) *size /= run;
    return run;
  }

  // Each of the kernels takes `from`, the indices, `to`, these elements and an alarm.
  [[nodiscard]] KernelLaunch launch(std::shared_ptr<const Kernel> kernel,
                                    const NodePlanner& planner, Location from, Location to) const {
    Extents packed = {count, extent, stride, static_cast<std::int64_t>(is_small), std::ssize(axes)};
    for (const PairedAxis& axis : axes) {
      std::ranges::copy(pack_divisors({axis.extent}), std::back_inserter(packed));
      packed.insert(packed.end(), {axis.first, axis.second});
    }
    packed.resize(5 + 5 * axis_capacity(planner.node.operand(0)->rank()));
    return launch_of_threads(
        std::move(kernel), ceil_div(count, kIndexedByAThread),
        {from, planner.operand(1), to, std::move(packed), Alarm(planner.node, kIndexOutOfRange)});
  }

  std::int64_t count;
  std::int64_t extent;
  std::int64_t stride;
  bool is_small;
  std::vector<PairedAxis> axes;
};

class GatherLowering final : public OneKernelLowering {
 public:
  using OneKernelLowering::OneKernelLowering;

  void plan(const NodePlanner& planner) const override {
    const Value* result = planner.node.result();
    IndexedElements words(planner, planner.node.as<Gather>()->axis,
                          extents_of(result, planner.sizes));
    const int element_bytes = size_of(result->element());
    const std::int64_t run = words.join_runs(kValueAlignment / element_bytes);
    KernelLaunch launch = words.launch(kernel(), planner, planner.operand(0), planner.result(0));
    launch.arguments.emplace_back(static_cast<std::int32_t>(run * element_bytes));
    planner.add(std::move(launch));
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

std::shared_ptr<const Kernel> conversion_kernel(const Node& node, ElementType from,
                                                ElementType to) {
  return configured_kernel(
      "convert", declare_indices(node) + declare_type("From", from) + declare_type("To", to));
}

class ScatterLowering final : public Lowering {
 public:
  explicit ScatterLowering(const Node& node)
      : node_(node),
        accumulator_(scatter_accumulator(node)),
        scatter_(configured_kernel(
            "scatter", declare_indices(node) + declare_type("Element", node.result()->element()) +
                           declare_type("Accumulator", accumulator_) +
                           declare_combine(node.as<Scatter>()->kind))),
        widen_(conversion_kernel(node, node.result()->element(), accumulator_)),
        narrow_(conversion_kernel(node, accumulator_, node.result()->element())) {}

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    return widens() ? std::vector{widen_, scatter_, narrow_} : std::vector{scatter_};
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    return widens() ? Type{accumulator_, node_.result()->shape()}.bytes().evaluate(sizes) : 0;
  }

  void plan(const NodePlanner& planner) const override {
    const std::int64_t count = element_count(extents_of(node_.result(), planner.sizes));
    const IndexedElements updates(planner, node_.as<Scatter>()->axis,
                                  extents_of(node_.operand(2), planner.sizes));
    // An element costs several times as much to convert by its index as in order.
    const bool converts_all = widens() && updates.count > count / 16;
    if (!converts_all) {
      planner.add(MemoryCopy{planner.operand(0), planner.result(0),
                             count * size_of(node_.result()->element())});
    }
    if (updates.count == 0) return;
    const auto convert = [&](const auto& kernel, Location from, Location to) {
      IndexedElements converted = updates;
      if (converts_all) converted.count = count;
      KernelLaunch launch = converted.launch(kernel, planner, from, to);
      launch.arguments.emplace_back(std::int32_t{converts_all});
      planner.add(std::move(launch));
    };
    const Location sums = widens() ? planner.scratch() : planner.result(0);
    if (widens()) convert(widen_, planner.operand(0), sums);
    planner.add(updates.launch(scatter_, planner, planner.operand(2), sums));
    if (widens()) convert(narrow_, sums, planner.result(0));
  }

 private:
  [[nodiscard]] bool widens() const { return accumulator_ != node_.result()->element(); }

  const Node& node_;
  ElementType accumulator_;
  std::shared_ptr<const Kernel> scatter_;
  std::shared_ptr<const Kernel> widen_;
  std::shared_ptr<const Kernel> narrow_;
};

}  // namespace

std::unique_ptr<Lowering> lower_gather(const Node& node) {
  return std::make_unique<GatherLowering>(configured_kernel("gather", declare_indices(node)));
}

std::unique_ptr<Lowering> lower_scatter(const Node& node) {
  return std::make_unique<ScatterLowering>(node);
}

}  // namespace fuseline::cuda
