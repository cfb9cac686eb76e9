// The host's side of kernels/recurrent/step.cuh and tiled_step.cuh.
#include <algorithm>
#include <bit>
#include <limits>

#include "absl/strings/str_format.h"
#include "absl/strings/substitute.h"
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/matmul/cublas.h"
#include "backends/cuda/recurrent/packing.h"
#include "backends/cuda/recurrent/paths.h"
#include "graph/host_tensor.h"
#include "ops/fused/fusion.h"
#include "ops/source.h"

namespace fuseline::cuda {
namespace {

constexpr std::int64_t kStepWarp = 32;
constexpr std::int64_t kStepThreads = 128;

// Of the tiled step.
constexpr int kStepTileRows = 128;
constexpr int kStepTileUnits = 16;
constexpr int kStepTileThreads = 256;
constexpr int kStepTileStages = 6;
constexpr int kStepStageBytes = (kStepTileRows + 4 * kStepTileUnits) * 128;

constexpr const char* kStepConfigSource = R"(namespace fuseline::cuda::recurrent {
struct Config {
$0
  static constexpr bool kCoupledGates = $1, kResetsFirst = $2, kPeepholes = $3;
  static constexpr float kClip = $4;
  static constexpr int kHidden = $5, kLanes = $8;
  using Operand = $6;
  using Real = Compute<Element>;
  static __device__ Real apply(int side, int index, Real x) {
$7    return x;
  }
};
)";

constexpr const char* kStepEntrySource = R"(extern "C" __global__ void $0(
    int step, int only_resets, int hidden, const void* matmuls,
    const Config::Real* recalled, Config::Operand* operand, Config::Real* carried, float* peaks,
    const float* weight_scales, const Config::Element* bias, const Config::Element* peepholes,
    Config::Element* output, const int* lengths, int steps, int rows, Alarm alarm, $1$2) {
  const Step<Config, $5>::Arguments arguments = {
      step, only_resets, hidden, matmuls, recalled, operand, carried, peaks, weight_scales, bias,
      peepholes, output, {lengths, steps, rows, alarm}, $3};
  $4;
}
}
)";

constexpr const char* kTiledStepPrelude = R"(#include "backends/cuda/kernels/element.cuh"
namespace fuseline::cuda {
using Element = $0;
constexpr bool kByWarpgroups = true;
constexpr int kDepth = $1, kRows = $2, kColumns = $3, kThreads = $4, kStages = $5;
}
#include "backends/cuda/kernels/recurrent/tiled_step.cuh"
)";

std::string float_literal(float value) {
  const double wide = value;
  return literal(tensor_of_reals(ElementType::kFloat32, {}, {&wide, 1}));
}

// What a layer's arithmetic may save. Only a fused one, with its bounded sigmoid and tanh, saves
// anything. The library reads a live weight as it lies.
struct Shortcuts {
  Shortcuts(const Node& node, const RecurrentStack& stack, Precision precision)
      : approximates(fusion_body(node, kRecurrentFusion) != nullptr &&
                     (precision == Precision::kFast || is_half(stack.element()))),
        narrows(approximates && stack.element() == ElementType::kFloat32 &&
                constant_of(stack.layers.front()->operand(Recurrent::kStateWeights)) != nullptr),
        operand(narrows ? ElementType::kFloat16 : stack.element()) {}

  bool approximates;
  bool narrows;
  ElementType operand;  // Of the state's matmul.
};

// The body of Config::apply.
std::string gate_function_cases(const Recurrent& op, const Shortcuts& shortcuts) {
  const auto call = [&](int side, std::size_t index) {
    const GateFunction function = op.functions_of(side).at(index);
    return absl::Substitute("$0$1<Real>(x, $2, $3)", shortcuts.approximates ? "Approximate" : "",
                            GateFunction::kNames.at(static_cast<std::size_t>(function.kind)),
                            float_literal(function.alpha), float_literal(function.beta));
  };
  std::string cases;
  for (std::size_t index = 0; index < op.functions_of(0).size(); ++index) {
    absl::SubstituteAndAppend(&cases, "    if (index == $0) return side == 0 ? $1 : $2;\n", index,
                              call(0, index), call(op.directions() - 1, index));
  }
  return cases;
}

const Dim& hidden_size(const RecurrentStack& stack) {
  return stack.layers.front()->operand(Recurrent::kStateWeights)->shape()[2];
}

// How many of a warp's threads have one sequence.
std::int64_t sequence_lanes(const RecurrentStack& stack) {
  const Dim& hidden = hidden_size(stack);
  const std::int64_t units = hidden.is_constant() ? hidden.constant() : kStepWarp;
  return std::bit_ceil(static_cast<unsigned>(std::min(units, kStepWarp)));
}

std::string step_config(const RecurrentStack& stack, const Shortcuts& shortcuts) {
  const Recurrent& op = stack.op();
  const Dim& hidden = hidden_size(stack);
  const float clip = std::min(op.clip.value_or(0), std::numeric_limits<float>::max());
  return absl::Substitute(kStepConfigSource, common_config(stack), op.coupled_gates,
                          op.resets_first(), op.has_peepholes, absl::StrFormat("%a", clip),
                          hidden.is_constant() ? hidden.constant() : 0,
                          storage_type_name(shortcuts.operand), gate_function_cases(op, shortcuts),
                          sequence_lanes(stack));
}

Kernel step_kernel(const RecurrentStack& stack, const Shortcuts& shortcuts) {
  return {
      "recurrent_step",
      absl::StrCat(
          "#include \"backends/cuda/kernels/recurrent/step.cuh\"\n", step_config(stack, shortcuts),
          absl::Substitute(kStepEntrySource, "recurrent_step", state_parameters(0), "",
                           state_initializer(0), "Step<Config>::run(arguments)", "Config::Real"))};
}

// At a large batch, storing the input's matmuls takes as long as computing them. So a float16 layer
// rounds them to its own type, as cuDNN does. bfloat16 would be too coarse.
ElementType tiled_projection_type(ElementType element) {
  return element == ElementType::kFloat16 ? element : sum_type(element);
}

// Null if no batch could take it.
std::shared_ptr<const Kernel> tiled_step_kernel(const RecurrentStack& stack,
                                                const Shortcuts& shortcuts, const Target& target) {
  const Dim& hidden = hidden_size(stack);
  if (!target.has_warpgroup_mma || !shortcuts.approximates || !is_half(shortcuts.operand) ||
      stack.op().cell == Cell::kRnn || stack.op().resets_first() || !hidden.is_constant() ||
      hidden == 0 || !hidden.is_multiple_of(kStepTileUnits) ||
      hidden.constant() / kStepTileUnits * stack.op().directions() > target.processors) {
    return nullptr;
  }
  const char* projected = storage_type_name(tiled_projection_type(stack.element()));
  return std::make_shared<const Kernel>(Kernel{
      "recurrent_tiled_step",
      absl::StrCat(
          absl::Substitute(kTiledStepPrelude, storage_type_name(shortcuts.operand),
                           hidden.constant(), kStepTileRows, 4 * kStepTileUnits, kStepTileThreads,
                           kStepTileStages),
          step_config(stack, shortcuts),
          absl::Substitute(
              kStepEntrySource, "__launch_bounds__(kThreads, 1) recurrent_tiled_step",
              state_parameters(0), ", const Element* previous, const Element* weights",
              state_initializer(0),
              absl::StrCat("run_tiled_step<Config, ", projected, ">(arguments, previous, weights)"),
              projected))});
}

// What follows the input's matmuls in the scratch, as offsets.
struct StepScratch {
  StepScratch(const LayerSizes& sizes, ElementType element) {
    const auto bytes = [&](ElementType type, std::int64_t width) {
      return round_up(Type{type, {sizes.directions, sizes.batch, width}}.bytes(), 256).constant();
    };
    recalled = sizes.projection_bytes(element);
    operand = recalled + bytes(sum_type(element), sizes.gate_rows);
    carried = operand + bytes(element, sizes.hidden);
    peaks = carried + 2 * bytes(sum_type(element), sizes.hidden);
    end = peaks + bytes(ElementType::kFloat32, 1);
  }

  std::int64_t recalled;
  std::int64_t operand;
  std::int64_t carried;
  std::int64_t peaks;
  std::int64_t end;
};

class StepwiseLowering final : public Lowering {
 public:
  StepwiseLowering(const Node& node, const RecurrentStack& stack, const LoweringContext& context)
      : stack_(stack),
        layer_(*stack.layers.front()),
        precision_(context.options.precision),
        shortcuts_(node, stack, precision_),
        memory_(node, stack, context),
        kernel_(std::make_shared<Kernel>(step_kernel(stack, shortcuts_))),
        tiled_(tiled_step_kernel(stack, shortcuts_, context.options.target)),
        processors_(context.options.target.processors) {
    memory_.keep(layer_.operand(Recurrent::kInputWeights), context);
    if (const Value* bias = layer_.operand(Recurrent::kBias); !is_isolated_zeros(bias)) {
      memory_.keep(bias, context);
    }
    if (shortcuts_.narrows) {
      narrowed_ = narrow_state_weights(node, *context.packer);
    } else {
      memory_.keep(layer_.operand(Recurrent::kStateWeights), context);
    }
  }

  [[nodiscard]] std::vector<std::shared_ptr<const Kernel>> kernels() const override {
    return tiled_ != nullptr ? std::vector{kernel_, tiled_} : std::vector{kernel_};
  }
  void load_libraries() const override { load_cublas(stack_.element()); }

  [[nodiscard]] std::int64_t scratch_bytes(const Sizes& sizes) const override {
    return StepScratch(LayerSizes(layer_, sizes), stack_.element()).end;
  }

  [[nodiscard]] bool may_overwrite(int operand, int result) const override {
    return memory_.updates_state(operand, result);
  }

  void plan(const NodePlanner& planner) const override {
    const LayerSizes sizes(layer_, planner.sizes);
    const std::optional<std::array<int, 3>> grid = tiled_grid(sizes);
    const ElementType projected = (grid ? tiled_projection_type : sum_type)(stack_.element());
    KernelLaunch launch =
        step_launch(planner, sizes, project_input(planner, stack_, memory_, precision_, projected));
    const auto run_cell = [&](int step, bool only_resets) {
      launch.arguments[0] = step;
      launch.arguments[1] = static_cast<int>(only_resets);
      planner.add(launch);
    };

    run_cell(-1, false);
    if (grid) {
      plan_tiled_steps(planner, sizes, *grid, std::move(launch));
      return;
    }
    for (int step = 0; step < sizes.steps; ++step) {
      if (stack_.op().resets_first()) {
        planner.add(state_matmul(planner, sizes, 0, 2));
        run_cell(step, true);
        planner.add(state_matmul(planner, sizes, 2, 1));
      } else {
        planner.add(state_matmul(planner, sizes, 0, gate_count(stack_.op().cell)));
      }
      run_cell(step, false);
    }
  }

 private:
  // Unset unless the tiles are mostly full and all run at once. Otherwise the library's are better.
  [[nodiscard]] std::optional<std::array<int, 3>> tiled_grid(const LayerSizes& sizes) const {
    const std::int64_t runs = ceil_div(sizes.batch, std::int64_t{kStepTileRows});
    if (tiled_ == nullptr || 2 * sizes.batch <= kStepTileRows ||
        runs * (sizes.hidden / kStepTileUnits) * sizes.directions > processors_) {
      return std::nullopt;
    }
    return std::array{sizes.hidden / kStepTileUnits, static_cast<int>(runs), sizes.directions};
  }

  // `launch` is the plain step's. The operand takes turns with the room for the library's sums.
  void plan_tiled_steps(const NodePlanner& planner, const LayerSizes& sizes,
                        const std::array<int, 3>& grid, KernelLaunch launch) const {
    constexpr int kOperandArgument = 5;
    const StepScratch offsets(sizes, stack_.element());
    const std::array operands = {planner.scratch() + offsets.operand,
                                 planner.scratch() + offsets.recalled};
    launch.kernel = tiled_;
    launch.grid = grid;
    launch.threads = kStepTileThreads;
    launch.shared_bytes = kStepTileStages * kStepStageBytes;
    for (int step = 0; step < sizes.steps; ++step) {
      KernelLaunch own = launch;
      own.arguments[0] = step;
      own.arguments[kOperandArgument] = operands.at(1 - step % 2);
      own.arguments.insert(own.arguments.end(), {operands.at(step % 2), state_weights(planner)});
      planner.add(std::move(own));
    }
  }

  [[nodiscard]] Location state_weights(const NodePlanner& planner) const {
    return shortcuts_.narrows ? narrowed_.values
                              : memory_.at(planner, layer_.operand(Recurrent::kStateWeights));
  }

  [[nodiscard]] KernelLaunch step_launch(const NodePlanner& planner, const LayerSizes& sizes,
                                         Location matmuls) const {
    const StepScratch offsets(sizes, stack_.element());
    const Location scratch = planner.scratch();
    const std::int64_t lanes = sequence_lanes(stack_);
    const std::int64_t rows = lanes < kStepWarp ? kStepThreads / lanes : 1;  // In a block.
    const std::int64_t threads = std::min(round_up(sizes.hidden, lanes), kStepThreads);
    const Value* peepholes =
        stack_.op().has_peepholes ? layer_.operand(Recurrent::kPeepholes) : nullptr;
    KernelLaunch launch = {
        .kernel = kernel_,
        .grid = {static_cast<int>(ceil_div(sizes.batch, rows)),
                 static_cast<int>(ceil_div(sizes.hidden, threads)), sizes.directions},
        .threads = static_cast<int>(rows * threads),
        .is_dependent_launch = true,
        .arguments = {0, 0, sizes.hidden, matmuls, scratch + offsets.recalled,
                      scratch + offsets.operand, scratch + offsets.carried, scratch + offsets.peaks,
                      narrowed_.scales, memory_.pointer(planner, layer_.operand(Recurrent::kBias)),
                      memory_.pointer(planner, peepholes)}};
    memory_.append_shared_arguments(planner, launch.arguments);
    return launch;
  }

  // The matmul of the state with the weights of `gates` gates from `first_gate` on.
  [[nodiscard]] Matmul state_matmul(const NodePlanner& planner, const LayerSizes& sizes,
                                    std::int64_t first_gate, std::int64_t gates) const {
    const ElementType element = shortcuts_.operand;
    const StepScratch offsets(sizes, stack_.element());
    const std::int64_t hidden = sizes.hidden;
    const Location weights = state_weights(planner);
    Matmul matmul =
        weight_matmul(planner, element, precision_, {sizes.batch, gates * hidden, hidden});
    matmul.batch = sizes.directions;
    matmul.lhs = {planner.scratch() + offsets.operand, false, hidden, sizes.batch * hidden};
    matmul.rhs = {weights + first_gate * hidden * hidden * size_of(element), true, hidden,
                  sizes.gate_rows * hidden};
    matmul.result = {
        planner.scratch() + offsets.recalled + first_gate * hidden * size_of(sum_type(element)),
        false, sizes.gate_rows, sizes.batch * sizes.gate_rows};
    return matmul;
  }

  RecurrentStack stack_;
  const Node& layer_;
  Precision precision_;
  Shortcuts shortcuts_;
  StackMemory memory_;
  PackedWeights narrowed_;
  std::shared_ptr<const Kernel> kernel_;
  std::shared_ptr<const Kernel> tiled_;
  int processors_;
};

}  // namespace

std::unique_ptr<Lowering> lower_stepwise(const Node& node, const RecurrentStack& stack,
                                         const LoweringContext& context) {
  return std::make_unique<StepwiseLowering>(node, stack, context);
}

}  // namespace fuseline::cuda
