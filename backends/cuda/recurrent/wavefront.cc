// The host's side of kernels/recurrent/wavefront.cuh.
#include <algorithm>

#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "backends/cuda/matmul/cublas.h"
#include "backends/cuda/recurrent/packing.h"
#include "backends/cuda/recurrent/paths.h"

namespace fuseline::cuda {
namespace {

constexpr int kBlockUnits = 32;
constexpr int kMaxClusterTiles = 4;
// A wider input would take longer to stage and multiply than a step lasts.
constexpr int kWidestOwnInput = 128;
// A cluster computes at least 64 units. For a layer this narrow, the stepwise path is faster once
// the batch takes so many waves of clusters.
constexpr std::int64_t kMostNarrowUnits = 16;
constexpr std::int64_t kMostNarrowWaves = 8;
constexpr std::int64_t kTicketBytes = 256;

constexpr const char* kWavefrontSource = R"(#include "backends/cuda/kernels/recurrent/wavefront.cuh"
namespace fuseline::cuda::recurrent {
struct Config {
$0
  static constexpr int $1;
  static constexpr bool kProjected = $2;
};
extern "C" __global__ void __launch_bounds__(256, 1) recurrent_wavefront(
    const void* input, const uint4* state_weights, const float4* state_scales,
    const uint4* first_weights, const uint4* upper_weights, const float4* upper_scales,
    const float4* biases, const float* head_weights,
    Config::Element* head, uint32_t* ticket, float* handed_scales, Job<Config>::State* handed,
    int tiles, Config::Element* output, const int* lengths, int steps, int rows,
    Alarm alarm, $3) {
  run_wavefront<Config>(
      {input, {state_weights, state_scales}, first_weights,
       {upper_weights, upper_scales}, biases, head_weights, head, ticket, handed_scales, handed,
       tiles, output, {lengths, steps, rows, alarm}},
      [&](int layer) { return pick(layer, $4); });
}
}
)";

// The kernel's sizes, which no call changes.
struct WavefrontShape {
  WavefrontShape(const RecurrentStack& stack, const PassOptions& options)
      : layers(static_cast<int>(stack.layers.size())),
        parts(stack_parts(stack, options)),
        inputs(stack.input.value->shape()[2].constant()),
        // An asynchronous store needs a cluster of two blocks or more.
        units(static_cast<int>(std::max<std::int64_t>(round_up(stack.hidden(), kBlockUnits), 64))),
        is_projected(inputs > kWidestOwnInput),
        depth(is_projected ? 32 : static_cast<int>(round_up(inputs, 32))) {}

  [[nodiscard]] int blocks() const { return units / kBlockUnits; }
  [[nodiscard]] WarpShare square_share() const {
    return {.units = 8, .columns = units, .groups = units / 8, .runs = 1, .parts = parts};
  }
  [[nodiscard]] WarpShare first_share() const {
    WarpShare share = square_share();
    share.columns = depth;
    share.is_tf32 = true;
    return share;
  }
  [[nodiscard]] int state_bytes() const { return parts * units * 16; }
  // At least the size of the kernel's `Shared`, which it checks.
  [[nodiscard]] int shared_bytes() const {
    const int states = kMaxClusterTiles * 2 * state_bytes();
    const int staged_inputs = 2 * parts * std::max(units, 2 * depth + 8) * 16;
    const int square = square_share().shared_bytes();
    const int weights = 4 * (square + std::max(square, first_share().shared_bytes()));
    return states + staged_inputs + weights + (13 << 10);
  }

  int layers;
  int parts;
  std::int64_t inputs;
  int units;
  bool is_projected;
  int depth;
};

Kernel wavefront_kernel(const RecurrentStack& stack, const WavefrontShape& shape) {
  std::vector<std::string> parameters;
  std::vector<std::string> initializers;
  for (int layer = 0; layer < shape.layers; ++layer) {
    parameters.push_back(state_parameters(layer));
    initializers.push_back(state_initializer(layer));
  }
  const std::string sizes = absl::Substitute(
      "kLayers = $0, kInputs = $1, kHidden = $2, kUnits = $3, kDepth = $4, kParts = $5, "
      "kHeadWidth = $6, kSharedBytes = $7",
      shape.layers, shape.inputs, stack.hidden(), shape.units, shape.depth, shape.parts,
      stack.head ? stack.head->weights->shape()[1].constant() : 0, shape.shared_bytes());
  return {
      "recurrent_wavefront",
      absl::Substitute(kWavefrontSource, common_config(stack), sizes, shape.is_projected,
                       absl::StrJoin(parameters, ",\n    "), absl::StrJoin(initializers, ", "))};
}

class WavefrontLowering final : public Lowering {
 public:
  WavefrontLowering(const Node& node, const RecurrentStack& stack, const LoweringContext& context)
      : stack_(stack),
        options_(context.options),
        shape_(stack, context.options),
        memory_(node, stack, context),
        kernel_(std::make_shared<Kernel>(wavefront_kernel(stack, shape_))),
        state_weights_(pack_weights(node, 0, shape_.layers, Recurrent::kStateWeights,
                                    shape_.square_share(), *context.packer)),
        biases_(pack_biases(node, shape_.units, *context.packer)) {
    WeightPacker& packer = *context.packer;
    if (stack.head) head_weights_ = pack_head(node, shape_.units, packer);
    if (shape_.is_projected) {
      memory_.keep(stack.layers.front()->operand(Recurrent::kInputWeights), context);
    } else {
      first_weights_ =
          pack_weights(node, 0, 1, Recurrent::kInputWeights, shape_.first_share(), packer).values;
    }
    if (shape_.layers > 1) {
      upper_weights_ = pack_weights(node, 1, shape_.layers - 1, Recurrent::kInputWeights,
                                    shape_.square_share(), packer);
    }
    const Dim& batch = stack.layers.front()->operand(Recurrent::kInput)->shape()[1];
    if (shape_.layers == 1 && !stack.head && stack.hidden() <= kMostNarrowUnits &&
        (!batch.is_constant() || takes_many_waves(batch.constant()))) {
      stepwise_ = lower_stepwise(node, stack, context);
    }
  }

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    std::vector all = {kernel_};
    if (stepwise_ != nullptr) std::ranges::copy(stepwise_->kernels(), std::back_inserter(all));
    return all;
  }
  void load_libraries() const override {
    if (shape_.is_projected) load_cublas(stack_.element());
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    const LayerSizes layer(*stack_.layers.front(), sizes);
    if (prefers_stepwise(layer)) return stepwise_->scratch_bytes(sizes);
    return projection_bytes(layer) + awaited_bytes(layer);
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
    const Location ticket = planner.scratch() + projection_bytes(sizes);
    if (shape_.layers > 1) planner.add(MemoryFill{ticket, awaited_bytes(sizes), kAwaitedByte});
    const Location input = shape_.is_projected
                               ? project_input(planner, stack_, memory_, options_.precision)
                               : memory_.at(planner, stack_.input.value);

    const int tiles = tiles_per_cluster(sizes);
    KernelLaunch launch = {
        .kernel = kernel_,
        .grid = {static_cast<int>(cluster_count(sizes, tiles) * shape_.blocks()), 1, 1},
        .threads = 256,
        .cluster = shape_.blocks(),
        .shared_bytes = shape_.shared_bytes(),
        .arguments = {input}};
    for (const Location& weights :
         {state_weights_.values, state_weights_.scales, first_weights_, upper_weights_.values,
          upper_weights_.scales, biases_, head_weights_}) {
      launch.arguments.emplace_back(planner.packed(weights));
    }
    launch.arguments.insert(launch.arguments.end(),
                            {memory_.pointer(planner, stack_.head ? stack_.head->result : nullptr),
                             ticket, ticket + kTicketBytes, ticket + header_bytes(sizes), tiles});
    memory_.append_shared_arguments(planner, launch.arguments);
    planner.add(std::move(launch));
  }

 private:
  // A cluster lies within one GPC, which leaves about a tenth of the processors over.
  [[nodiscard]] int resident_clusters() const {
    return std::max(options_.target.processors * 11 / 12 / shape_.blocks(), 1);
  }

  [[nodiscard]] bool takes_many_waves(std::int64_t batch) const {
    return batch > kMostNarrowWaves * resident_clusters() * kMaxClusterTiles * kRecurrentTileRows;
  }

  [[nodiscard]] bool prefers_stepwise(const LayerSizes& sizes) const {
    return stepwise_ != nullptr && takes_many_waves(sizes.batch);
  }

  [[nodiscard]] std::int64_t projection_bytes(const LayerSizes& sizes) const {
    return shape_.is_projected ? sizes.projection_bytes(stack_.element()) : 0;
  }

  // The ticket, and the scales of what each layer hands to the next.
  [[nodiscard]] std::int64_t header_bytes(const LayerSizes& sizes) const {
    return kTicketBytes +
           round_up((shape_.layers - 1) * sizes.tiles() * kRecurrentTileRows * 4, 256);
  }

  // The header, and the states handed on.
  [[nodiscard]] std::int64_t awaited_bytes(const LayerSizes& sizes) const {
    return header_bytes(sizes) + element_count(Extents{shape_.layers - 1, sizes.steps,
                                                       sizes.tiles(), shape_.state_bytes()});
  }

  [[nodiscard]] std::int64_t cluster_count(const LayerSizes& sizes, int tiles) const {
    return ceil_div(sizes.tiles(), tiles) * sizes.directions * shape_.layers;
  }

  // A lone tile waits for its state about a third of the time, so more tiles cost less each; but
  // they leave fewer clusters to share the GPU.
  [[nodiscard]] int tiles_per_cluster(const LayerSizes& sizes) const {
    const auto cost = [&](int tiles) {
      return ceil_div(cluster_count(sizes, tiles), resident_clusters()) * std::max(2 * tiles, 3);
    };
    int best = 1;
    for (int tiles = 2; tiles <= kMaxClusterTiles; ++tiles) {
      if (cost(tiles) < cost(best)) best = tiles;
    }
    return best;
  }

  RecurrentStack stack_;
  PassOptions options_;
  WavefrontShape shape_;
  StackMemory memory_;
  std::shared_ptr<const Kernel> kernel_;
  std::unique_ptr<Lowering> stepwise_;  // Null if no batch could take it.
  PackedWeights state_weights_;
  Location biases_;
  // A stack that lacks one of these passes the kernel another address, which it does not read.
  Location first_weights_ = biases_;
  PackedWeights upper_weights_ = state_weights_;
  Location head_weights_ = biases_;
};

}  // namespace

std::unique_ptr<Lowering> lower_wavefront(const Node& node, const RecurrentStack& stack,
                                          const LoweringContext& context) {
  return std::make_unique<WavefrontLowering>(node, stack, context);
}

}  // namespace fuseline::cuda
