#include <algorithm>
#include <limits>
#include <numeric>

#include "backends/cuda/plan/divisor.h"
#include "backends/cuda/simple/simple_kernel.h"
#include "backends/cuda/window/kernels.h"
#include "backends/cuda/window/window_text.h"

namespace fuseline::cuda {
namespace {

// Of kernels/window/implicit_matmul.cuh.
constexpr int kPatchLineBytes = 128;
constexpr int kSumsPadding = 8;
constexpr int kMostDepthSplits = 8;
// So few go through L1. Every block would ask the same few slices of L2 for them.
constexpr std::int64_t kMostCachedWeightBytes = 32 << 10;

// A convolution as a product of [pixels, depth] and [filters, depth].
struct PatchProduct {
  explicit PatchProduct(const WindowBody& body)
      : type(body.sums->element()),
        filters(body.sums->shape().back().constant()),
        depth(element_count(std::span(body.weights->shape()).subspan(1)).constant()),
        pixels(element_count(std::span(body.sums->shape()).first(body.sums->rank() - 1))) {}

  [[nodiscard]] std::int64_t steps() const {
    return ceil_div(depth * size_of(type), std::int64_t{kPatchLineBytes});
  }

  ElementType type;
  std::int64_t filters;
  std::int64_t depth;
  Dim pixels;
};

struct PatchTiling {
  int rows;  // Pixels.
  int columns;
  int stages;
  bool splits = false;  // Whether the blocks of a cluster may share a tile's depth.

  bool operator==(const PatchTiling&) const = default;

  [[nodiscard]] int threads() const { return 2 * rows; }

  [[nodiscard]] std::int64_t tiles(const PatchProduct& product, std::int64_t pixels) const {
    return ceil_div(pixels, std::int64_t{rows}) * ceil_div(product.filters, std::int64_t{columns});
  }

  [[nodiscard]] int shared_bytes(const PatchProduct& product) const {
    const int operands = static_cast<int>(std::min<std::int64_t>(stages, product.steps())) *
                         (rows + columns) * kPatchLineBytes;
    const int sums = rows * (columns + kSumsPadding) * size_of(ElementType::kFloat32);
    return splits ? operands + sums : std::max(operands, sums);
  }
};

// The width that covers the filters at least cost. Each tile also gathers the pixels again.
int tile_columns(std::int64_t filters, std::initializer_list<int> widths) {
  constexpr int kCostOfPixels = 48;
  return std::ranges::min(widths, {}, [&](std::int64_t width) {
    return ceil_div(filters, width) * (width + kCostOfPixels);
  });
}

PatchTiling large_tiling(const PatchProduct& product) {
  return {.rows = 128, .columns = tile_columns(product.filters, {128, 96, 64, 32}), .stages = 3};
}

// For a block that has its processor to itself, and must hide the latency of its own loads.
PatchTiling deep_tiling(const PatchProduct& product, const Target& target) {
  constexpr int kMostStages = 6;
  PatchTiling tiling = large_tiling(product);
  if (product.steps() > kMostStages) {
    const int stage_bytes = (tiling.rows + tiling.columns) * kPatchLineBytes;
    tiling.stages = std::min(kMostStages, target.shared_memory_bytes / stage_bytes);
  }
  return tiling;
}

// Adding up the parts takes about as long as a few steps.
int depth_splits(const PatchProduct& product, const PatchTiling& tiling, std::int64_t pixels,
                 const Target& target) {
  constexpr std::int64_t kLeastSteps = 4;
  int splits = 1;
  while (target.has_clusters && splits < kMostDepthSplits &&
         2L * splits * tiling.tiles(product, pixels) <= target.processors &&
         2L * splits * kLeastSteps <= product.steps()) {
    splits *= 2;
  }
  return splits;
}

// For sizes at which large tiles would leave most of the GPU idle. It is one for all open sizes.
PatchTiling small_tiling(const PatchProduct& product, const Target& target) {
  const std::int64_t pixels = product.pixels.is_constant() ? product.pixels.constant() : 1;
  PatchTiling tiling = {
      .rows = 64, .columns = tile_columns(product.filters, {64, 32}), .stages = 4};
  tiling.splits = depth_splits(product, tiling, pixels, target) > 1;
  return tiling;
}

PatchTiling tiling_for(const PatchProduct& product, std::int64_t pixels, const Target& target) {
  const std::int64_t tiles = large_tiling(product).tiles(product, pixels);
  if (tiles > target.processors) return large_tiling(product);
  return 3 * tiles >= 2L * target.processors ? deep_tiling(product, target)
                                             : small_tiling(product, target);
}

class ImplicitMatmulLowering final : public Lowering {
 public:
  ImplicitMatmulLowering(const Graph& body, const PassOptions& options)
      : body_(body), product_(body_), target_(options.target) {
    std::vector tilings = {small_tiling(product_, target_), deep_tiling(product_, target_),
                           large_tiling(product_)};
    if (product_.pixels.is_constant()) {
      tilings = {tiling_for(product_, product_.pixels.constant(), target_)};
    }
    const std::string problem = declare_problem(body, options.precision);
    for (const PatchTiling& tiling : tilings) {
      Kernel kernel = *configured_kernel("window/implicit_matmul", problem + declare_tiling(tiling),
                                         "window/run");
      kernel.reliefs = 3;
      forms_.push_back({tiling, std::make_shared<const Kernel>(std::move(kernel))});
    }
  }

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    std::vector<std::shared_ptr<const Kernel>> all;
    std::ranges::transform(forms_, std::back_inserter(all), &Form::kernel);
    return all;
  }

  void plan(const NodePlanner& planner) const override {
    const std::int64_t pixels = product_.pixels.evaluate(planner.sizes);
    const auto& [tiling, kernel] =
        *std::ranges::find(forms_, tiling_for(product_, pixels, target_), &Form::tiling);
    const std::int64_t tiles = tiling.tiles(product_, pixels);
    if (tiles > std::numeric_limits<int>::max()) exhausted("no GPU holds ", pixels, " pixels");
    const int splits = tiling.splits ? depth_splits(product_, tiling, pixels, target_) : 1;
    planner.add(
        KernelLaunch{.kernel = kernel,
                     .grid = {static_cast<int>(tiles) * splits, 1, 1},
                     .threads = tiling.threads(),
                     .cluster = splits,
                     .shared_bytes = tiling.shared_bytes(product_),
                     .is_dependent_launch = true,
                     .arguments = {planner.operand(body_.input->index()),
                                   planner.operand(body_.weights->index()), window_tensors(planner),
                                   pixels, image_extents(body_.input, planner.sizes),
                                   pack_divisors(image_extents(body_.sums, planner.sizes)), splits,
                                   goes_backward(planner)}});
  }

 private:
  struct Form {
    PatchTiling tiling;
    std::shared_ptr<const Kernel> kernel;
  };

  [[nodiscard]] std::string declare_problem(const Graph& body, Precision precision) const {
    const std::vector<Window>& windows = body_.anchor->as<Convolution>()->windows;
    const bool is_padded = std::ranges::any_of(
        windows, [](const Window& w) { return w.pad_before > 0 || w.pad_after > 0; });
    return absl::StrCat(
        declare_windows(*body_.anchor, windows), declare_flag("kIsPadded", is_padded),
        declare_number("kChannels", body_.input->shape().back().constant()),
        declare_number("kFilters", product_.filters), declare_number("kDepth", product_.depth),
        declare_flag("kByWarpgroups", target_.has_warpgroup_mma && is_half(product_.type)),
        declare_flag("kCachesWeights",
                     body_.weights->type().bytes().constant() <= kMostCachedWeightBytes),
        declare_window_epilogue(body, static_cast<int>(std::gcd(product_.filters, 8)), precision));
  }

  static std::string declare_tiling(const PatchTiling& tiling) {
    return absl::StrCat(
        declare_number("kRows", tiling.rows), declare_number("kColumns", tiling.columns),
        declare_number("kThreads", tiling.threads()), declare_number("kStages", tiling.stages),
        declare_flag("kSplits", tiling.splits));
  }

  WindowBody body_;
  PatchProduct product_;
  Target target_;
  std::vector<Form> forms_;
};

}  // namespace

std::unique_ptr<Lowering> lower_implicit_matmul(const Graph& body, const PassOptions& options) {
  return std::make_unique<ImplicitMatmulLowering>(body, options);
}

}  // namespace fuseline::cuda
