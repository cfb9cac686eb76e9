#include "backends/cuda/attention/hopper.h"

#include <algorithm>

#include "absl/strings/substitute.h"
#include "backends/cuda/attention/hopper_problem.h"
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/kernels/attention/hopper/layout.cuh"
#include "backends/cuda/simple/simple_kernel.h"

namespace fuseline::cuda {
namespace {

using hopper_attention::Bias;
using HopperLayout = hopper_attention::Layout;

struct HopperVariant {
  HopperLayout layout;
  double step_time;  // Of one unit, relative to the other variants.
  std::shared_ptr<const Kernel> kernel;
};

// The shapes of item that suit the problem at some size. More consumers hide more latency, and
// several rows keep them busy on fewer queries.
std::vector<HopperVariant> variants_for(const HopperProblem& problem) {
  const auto width = static_cast<int>(problem.parts.key_width);
  const Bias bias = !problem.bias                       ? Bias::kNone
                    : problem.bias->element_stride == 1 ? Bias::kAlongKeys
                                                        : Bias::kAlongQueries;
  const auto variant = [&](int consumers, int query_tiles, int rows, double step_time) {
    return HopperVariant{{width, bias, consumers, query_tiles, rows}, step_time};
  };
  if (width > 64) return {variant(2, 2, 1, 1)};
  if (width > 48) return {variant(3, 3, 1, 1), variant(2, 2, 1, 1.2)};
  if (width > 32) return {variant(3, 3, 1, 1), variant(2, 2, 1, 1.2), variant(4, 4, 1, 0.87)};
  if (!problem.rows_share_bias) return {variant(4, 4, 1, 1), variant(2, 2, 1, 1.4)};
  return {variant(4, 4, 1, 1), variant(3, 3, 3, 0.97), variant(4, 2, 2, 1.05)};
}

std::shared_ptr<const Kernel> hopper_kernel(const HopperProblem& problem,
                                            const HopperLayout& layout) {
  const AttentionBody& parts = problem.parts;
  const std::string declarations =
      absl::StrCat(declare_type("Element", parts.key->element()),
                   absl::Substitute("constexpr Layout kLayout = {$0, Bias{$1}, $2, $3, $4};\n",
                                    layout.width, static_cast<int>(layout.bias), layout.consumers,
                                    layout.query_tiles, layout.rows),
                   declare_flag("kHasGate", problem.gate.has_value()),
                   declare_flag("kScales", problem.scale != 1),
                   declare_flag("kScalesQueries", problem.query_factor != 1),
                   declare_flag("kMaskReplaces", problem.mask_replaces),
                   declare_flag("kZeroIfAllHidden", parts.blind == BlindQueries::kAllHidden),
                   declare_flag("kZeroIfNan", parts.blind == BlindQueries::kAnyNan));
  std::string mask_parameters;
  for (std::size_t i = 0; i < problem.mask_tensors.size(); ++i) {
    mask_parameters +=
        absl::Substitute(",\n    const $0* tensor$1, const __grid_constant__ MaskStrides strides$1",
                         storage_type_name(problem.mask_tensors[i].base->element()), i);
  }
  for (std::size_t i = 0; i < problem.mask_sizes.size(); ++i) {
    absl::StrAppend(&mask_parameters, ", int64_t size", i);
  }
  return std::make_shared<const Kernel>(
      Kernel{"hopper_attention_kernel",
             absl::Substitute(R"(#include "backends/cuda/kernels/attention/hopper/layout.cuh"
#include "backends/cuda/kernels/element.cuh"
namespace fuseline::cuda::hopper_attention {
$0}
#include "backends/cuda/kernels/attention/hopper/kernel.cuh"
namespace fuseline::cuda::hopper_attention {

using Map = const ptx::TensorMap;
extern "C" __global__ __launch_bounds__($1, 1) void hopper_attention_kernel(
    __grid_constant__ Map query, __grid_constant__ Map key, __grid_constant__ Map value,
    __grid_constant__ Map gate, __grid_constant__ Map output, __grid_constant__ Map bias,
    int batches, int rows, int heads, int queries, int keys, int heads_together, float scale,
    float query_factor$2) {
  run({query, key, value, gate, output, bias, batches, rows, heads, queries, keys, heads_together,
       scale, query_factor},
      [&](Item item, int key, float score) { return $3; });
}

}
)",
                              declarations, layout.threads, mask_parameters, problem.mask)});
}

// A view at one set of sizes, with the axes of a tensor map: element, line, head, row and batch.
struct Lines {
  std::int64_t offset;
  Extents extents;
  Extents strides;

  [[nodiscard]] bool is_aligned() const {
    return suits_copy_engine(offset) &&
           std::all_of(strides.begin() + 1, strides.end(), suits_copy_engine);
  }

  // The same values, each once, with lines as long as the copy engine needs. Returns their count.
  std::int64_t pack() {
    offset = 0;
    std::int64_t count = round_up(extents[0], 8);
    for (std::size_t axis = 1; axis < extents.size(); ++axis) {
      if (strides[axis] != 0) strides[axis] = std::exchange(count, count * extents[axis]);
    }
    return count;
  }

  [[nodiscard]] TensorMap map(const Location& base, std::vector<int> box) const {
    Extents byte_strides(strides.begin() + 1, strides.end());
    for (std::int64_t& stride : byte_strides) stride *= 2;
    const int line_bytes = 2 * box[0];
    return {base + 2 * offset, 2, extents, byte_strides, std::move(box), line_bytes};
  }
};

class HopperAttention final : public Lowering {
 public:
  HopperAttention(HopperProblem problem, int processors)
      : problem_(std::move(problem)), variants_(variants_for(problem_)), processors_(processors) {
    for (HopperVariant& variant : variants_) {
      variant.kernel = hopper_kernel(problem_, variant.layout);
    }
  }

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    std::vector<std::shared_ptr<const Kernel>> all;
    for (const HopperVariant& variant : variants_) all.push_back(variant.kernel);
    if (problem_.bias) all.push_back(pad_lines_);
    return all;
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    if (!problem_.bias) return 0;
    Lines bias = bias_lines(sizes);
    return bias.is_aligned() ? 0 : 2 * bias.pack();
  }

  void plan(const NodePlanner& planner) const override {
    using hopper_attention::kTile;
    const Sizes& sizes = planner.sizes;
    const AttentionBody& parts = problem_.parts;
    if (parts.keys.evaluate(sizes) == 0) {
      planner.add(MemoryFill{planner.result(0), parts.result->type().bytes().evaluate(sizes)});
      return;
    }
    const HopperVariant& variant = *std::ranges::min_element(
        variants_, {}, [&](const HopperVariant& one) { return estimated_time(one, sizes); });
    const HopperLayout& layout = variant.layout;
    const auto map = [&](const HopperProblem::View& view, const Dim& length, int lines, int rows) {
      const Location base =
          &view == &problem_.result ? planner.result(0) : planner.operand(view.base->index());
      return lines_of(view, parts.key_width, length, sizes)
          .map(base, {layout.line_bytes / 2, lines, 1, rows, 1});
    };
    const auto item_map = [&](const HopperProblem::View& view) {
      return map(view, parts.queries, layout.item_queries, layout.rows);
    };
    const auto size = [&](const Dim& dim) {
      return static_cast<std::int32_t>(dim.evaluate(sizes));
    };
    std::vector<Argument> arguments = {
        item_map(problem_.query),
        map(problem_.key, parts.keys, kTile, layout.rows),
        map(problem_.value, parts.keys, kTile, layout.rows),
        item_map(problem_.gate.value_or(problem_.query)),
        map(problem_.result, parts.queries, hopper_attention::kWarpQueries, 1),
        problem_.bias ? plan_bias(planner) : item_map(problem_.query),
        size(problem_.batch[HopperProblem::kBatch]),
        size(problem_.batch[HopperProblem::kRow]),
        size(problem_.batch[HopperProblem::kHead]),
        size(parts.queries),
        size(parts.keys),
        heads_together(sizes),
        static_cast<float>(problem_.scale),
        static_cast<float>(problem_.query_factor)};
    for (const HopperProblem::View& view : problem_.mask_tensors) {
      const auto& [head, row, batch] = view.batch_strides;
      arguments.emplace_back(planner.operand(view.base->index()) +
                             view.offset.evaluate(sizes) * size_of(view.base->element()));
      arguments.emplace_back(evaluate({head, row, batch, view.element_stride}, sizes));
    }
    for (const Dim& dim : problem_.mask_sizes) arguments.emplace_back(dim.evaluate(sizes));
    const std::int64_t blocks = std::min<std::int64_t>(items(layout, sizes), processors_);
    planner.add(KernelLaunch{.kernel = variant.kernel,
                             .grid = {static_cast<int>(blocks), 1, 1},
                             .threads = layout.threads,
                             .shared_bytes = layout.shared_bytes,
                             .is_dependent_launch = true,
                             .arguments = std::move(arguments)});
  }

 private:
  static constexpr int kAxisCapacity = 4;

  [[nodiscard]] std::int64_t items(const HopperLayout& layout, const Sizes& sizes) const {
    const auto& [heads, rows, batches] = problem_.batch;
    return (ceil_div(problem_.parts.queries, layout.item_queries) * ceil_div(rows, layout.rows) *
            heads * batches)
        .evaluate(sizes);
  }

  [[nodiscard]] double estimated_time(const HopperVariant& variant, const Sizes& sizes) const {
    const std::int64_t rounds = ceil_div(items(variant.layout, sizes), std::int64_t{processors_});
    return static_cast<double>(rounds * variant.layout.query_tiles * variant.layout.rows) *
           variant.step_time;
  }

  // As many as keep their bias in L2 while the rows go by.
  [[nodiscard]] std::int32_t heads_together(const Sizes& sizes) const {
    constexpr std::int64_t kCachedBytes = 20 << 20;
    const std::int64_t heads = problem_.batch[HopperProblem::kHead].evaluate(sizes);
    if (!problem_.rows_share_bias) return static_cast<std::int32_t>(heads);
    const std::int64_t bytes = (2 * problem_.parts.queries * problem_.parts.keys).evaluate(sizes);
    std::int64_t together = std::clamp<std::int64_t>(kCachedBytes / bytes, 1, heads);
    while (heads % together != 0) --together;
    return static_cast<std::int32_t>(together);
  }

  [[nodiscard]] Lines lines_of(const HopperProblem::View& view, const Dim& length, const Dim& count,
                               const Sizes& sizes) const {
    const auto& [heads, rows, batches] = problem_.batch;
    const auto& [head, row, batch] = view.batch_strides;
    return {view.offset.evaluate(sizes), evaluate({length, count, heads, rows, batches}, sizes),
            evaluate({view.element_stride, view.line_stride, head, row, batch}, sizes)};
  }

  [[nodiscard]] Lines bias_lines(const Sizes& sizes) const {
    Lines lines = lines_of(*problem_.bias, problem_.parts.keys, problem_.parts.queries, sizes);
    if (variants_.front().layout.bias == Bias::kAlongQueries) {
      std::swap(lines.extents[0], lines.extents[1]);
      std::swap(lines.strides[0], lines.strides[1]);
    }
    return lines;
  }

  // Adds a step that copies the bias, if its lines are not aligned.
  [[nodiscard]] TensorMap plan_bias(const NodePlanner& planner) const {
    const std::vector<int> box = {hopper_attention::kTile, hopper_attention::kTile, 1, 1, 1};
    const Lines stored = bias_lines(planner.sizes);
    const Location base = planner.operand(problem_.bias->base->index());
    if (stored.is_aligned()) return stored.map(base, box);

    Lines padded = stored;
    const std::int64_t length = stored.extents[0];
    const std::int64_t lines = padded.pack() / round_up(length, 8);
    std::vector<PairedAxis> axes;
    for (std::size_t axis = stored.extents.size() - 1; axis > 0; --axis) {
      if (stored.strides[axis] == 0) continue;
      axes.push_back({stored.extents[axis], stored.strides[axis], padded.strides[axis]});
    }
    planner.add(launch_of_rows(
        pad_lines_, lines, length,
        {base + 2 * stored.offset, planner.scratch(), pack_paired_axes(axes, kAxisCapacity), lines,
         static_cast<std::int32_t>(length)}));
    return padded.map(planner.scratch(), box);
  }

  HopperProblem problem_;
  std::vector<HopperVariant> variants_;
  int processors_;
  std::shared_ptr<const Kernel> pad_lines_ =
      configured_kernel("pad_lines", declare_axis_capacity(kAxisCapacity));
};

}  // namespace

std::unique_ptr<Lowering> lower_hopper_attention(const AttentionBody& parts,
                                                 const LoweringContext& context) {
  const Target& target = context.options.target;
  if (!target.has_warpgroup_mma) return nullptr;
  std::optional<HopperProblem> problem = as_hopper_problem(parts);
  if (!problem) return nullptr;
  return std::make_unique<HopperAttention>(std::move(*problem), target.processors);
}

}  // namespace fuseline::cuda
