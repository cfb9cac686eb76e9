// The host's side of kernels/recurrent/wide.cuh.
#include <algorithm>

#include "absl/strings/substitute.h"
#include "backends/cuda/matmul/cublas.h"
#include "backends/cuda/recurrent/packing.h"
#include "backends/cuda/recurrent/paths.h"

namespace fuseline::cuda {
namespace {

constexpr int kWideWarps = 8;
constexpr int kWideBlockUnits = 16;
// A team takes its tiles one after another. Past this many, the library's matmuls are faster.
constexpr int kMaxTeamTiles = 4;

constexpr const char* kWideSource = R"(#include "backends/cuda/kernels/recurrent/wide.cuh"
namespace fuseline::cuda::recurrent {
struct Config {
$0
  static constexpr int kHidden = $1, kUnits = $2, kParts = $3, kSharedBytes = $4;
};
extern "C" __global__ void __launch_bounds__(256, 1) recurrent_wide(
    const float* matmuls, const uint4* weights, const float4* scales, const float4* biases,
    uint4* exchanged, Config::Element* output, const int* lengths, int steps, int rows,
    Alarm alarm, $5) {
  WideLayer<Config>::run(
      {matmuls, {weights, scales}, biases, exchanged, output, {lengths, steps, rows, alarm}, $6});
}
}
)";

WarpShare wide_share(const RecurrentStack& stack, const PassOptions& options) {
  return {.units = kWideBlockUnits,
          .columns = static_cast<int>(round_up(ceil_div(stack.hidden(), kWideWarps), 32)),
          // Two blocks fill one 16-byte load of the state.
          .groups = static_cast<int>(round_up(ceil_div(stack.hidden(), kWideBlockUnits), 2)),
          .runs = kWideWarps,
          .parts = stack_parts(stack, options)};
}

// At least the size of the kernel's `Shared`, which it checks.
int wide_shared_bytes(const WarpShare& share) {
  return kWideWarps * share.shared_bytes() + (17 << 10);
}

class WideLowering final : public Lowering {
 public:
  WideLowering(const Node& node, const RecurrentStack& stack, const LoweringContext& context)
      : stack_(stack),
        options_(context.options),
        share_(wide_share(stack, context.options)),
        memory_(node, stack, context),
        stepwise_(lower_stepwise(node, stack, context)),
        weights_(pack_weights(node, 0, 1, Recurrent::kStateWeights, share_, *context.packer)),
        biases_(pack_biases(node, share_.padded_units(), *context.packer)),
        kernel_(std::make_shared<Kernel>(Kernel{
            "recurrent_wide",
            absl::Substitute(kWideSource, common_config(stack), stack.hidden(),
                             share_.columns * kWideWarps, share_.parts, wide_shared_bytes(share_),
                             state_parameters(0), state_initializer(0))})) {
    memory_.keep(stack.layers.front()->operand(Recurrent::kInputWeights), context);
  }

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    std::vector all = stepwise_->kernels();
    all.insert(all.begin(), kernel_);
    return all;
  }
  void load_libraries() const override { load_cublas(stack_.element()); }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    const LayerSizes layer(*stack_.layers.front(), sizes);
    if (prefers_stepwise(layer)) return stepwise_->scratch_bytes(sizes);
    return layer.projection_bytes(stack_.element()) + exchanged_bytes(layer);
  }

  [[nodiscard]] bool may_overwrite(int operand, int result) const override {
    return memory_.updates_state(operand, result);
  }

  void plan(const NodePlanner& planner) const override {
    const LayerSizes sizes(*stack_.layers.front(), planner.sizes);
    if (prefers_stepwise(sizes)) {
      stepwise_->plan(planner);
      return;
    }
    const Location matmuls = project_input(planner, stack_, memory_, options_.precision);
    const Location exchanged = planner.scratch() + sizes.projection_bytes(stack_.element());
    if (sizes.steps > 0) planner.add(MemoryFill{exchanged, exchanged_bytes(sizes), kAwaitedByte});

    KernelLaunch launch = {
        .kernel = kernel_,
        .grid = {share_.groups, sizes.directions, teams(sizes)},
        .threads = 32 * kWideWarps,
        .shared_bytes = wide_shared_bytes(share_),
        .is_cooperative = true,
        .arguments = {matmuls, planner.packed(weights_.values), planner.packed(weights_.scales),
                      planner.packed(biases_), exchanged}};
    memory_.append_shared_arguments(planner, launch.arguments);
    planner.add(std::move(launch));
  }

 private:
  // For each direction.
  [[nodiscard]] int teams(const LayerSizes& sizes) const {
    return static_cast<int>(std::min<std::int64_t>(
        options_.target.processors / (share_.groups * sizes.directions), sizes.tiles()));
  }

  [[nodiscard]] bool prefers_stepwise(const LayerSizes& sizes) const {
    return sizes.tiles() > std::int64_t{teams(sizes)} * kMaxTeamTiles;
  }

  [[nodiscard]] std::int64_t exchanged_bytes(const LayerSizes& sizes) const {
    const Shape shape = {sizes.directions, sizes.tiles(), sizes.steps,
                         share_.parts,     share_.groups, kWideBlockUnits * kRecurrentTileRows};
    return Type{ElementType::kFloat16, shape}.bytes().constant();
  }

  RecurrentStack stack_;
  PassOptions options_;
  WarpShare share_;
  StackMemory memory_;
  std::unique_ptr<Lowering> stepwise_;
  PackedWeights weights_;
  Location biases_;
  std::shared_ptr<const Kernel> kernel_;
};

}  // namespace

std::unique_ptr<Lowering> lower_wide_layer(const Node& node, const RecurrentStack& stack,
                                           const LoweringContext& context) {
  const Target& target = context.options.target;
  const WarpShare share = wide_share(stack, context.options);
  if (share.groups * stack.op().directions() > target.processors ||
      wide_shared_bytes(share) > target.shared_memory_bytes) {
    return lower_stepwise(node, stack, context);
  }
  return std::make_unique<WideLowering>(node, stack, context);
}

}  // namespace fuseline::cuda
