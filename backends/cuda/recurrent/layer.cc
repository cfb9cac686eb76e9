#include "backends/cuda/recurrent/layer.h"

#include <algorithm>
#include <limits>

#include "absl/strings/substitute.h"
#include "backends/cuda/codegen/expression.h"
#include "backends/cuda/recurrent/limits.h"
#include "backends/cuda/weights/packer.h"
#include "ops/fused/fusion.h"
#include "ops/movement.h"
#include "ops/weights.h"

namespace fuseline::cuda {
namespace {

// For cuBLASLt.
constexpr std::int64_t kRecurrentWorkspaceBytes = 1 << 20;

std::int32_t kernel_size(const Dim& size, const Sizes& sizes) {
  const std::int64_t value = size.evaluate(sizes);
  if (value > std::numeric_limits<std::int32_t>::max() / 2) {
    unsupported("a recurrent layer with an axis of ", value, " is too large for the GPU");
  }
  return static_cast<std::int32_t>(value);
}

}  // namespace

int stack_parts(const RecurrentStack& stack, const PassOptions& options) {
  // One step of a layer that small is over before rounding could save any time.
  const bool is_tiny =
      stack.hidden() <= 128 && stack.layers.front()->operand(Recurrent::kInput)->shape()[0] == 1;
  return operand_parts(stack.element(), is_tiny ? Precision::kStrict : options.precision);
}

std::string common_config(const RecurrentStack& stack) {
  constexpr std::array kCells = {"kRnn", "kGru", "kLstm"};
  const Recurrent& op = stack.op();
  int gate_positions = 0;
  for (int gate = 0; gate < 4; ++gate) gate_positions |= op.gate_positions[gate] << 2 * gate;
  return absl::Substitute(R"(  using Element = $0;
  static constexpr Cell kCell = Cell::$1;
  static constexpr int kDirections = $2;
  static constexpr bool kReversed = $3, kBatchMajorInput = $4, kBatchMajorOutput = $5;
  static constexpr int kGatePositions = $6;)",
                          storage_type_name(stack.element()),
                          kCells.at(static_cast<std::size_t>(op.cell)), op.directions(),
                          op.direction == Direction::kReverse, stack.input.is_batch_major,
                          stack.output && stack.output->is_batch_major, gate_positions);
}

std::string state_parameters(int layer) {
  return absl::Substitute(
      "const Config::Element* h$0, const Config::Element* c$0, Config::Element* final_h$0, "
      "Config::Element* final_c$0",
      layer);
}

std::string state_initializer(int layer) {
  return absl::Substitute("States<Config::Element>{h$0, c$0, final_h$0, final_c$0}", layer);
}

LayerSizes::LayerSizes(const Node& layer, const Sizes& sizes)
    : steps(kernel_size(layer.operand(Recurrent::kInput)->shape()[0], sizes)),
      batch(kernel_size(layer.operand(Recurrent::kInput)->shape()[1], sizes)),
      inputs(kernel_size(layer.operand(Recurrent::kInput)->shape()[2], sizes)),
      hidden(kernel_size(layer.operand(Recurrent::kStateWeights)->shape()[2], sizes)),
      directions(layer.as<Recurrent>()->directions()),
      gate_rows(std::int64_t{hidden} * gate_count(layer.as<Recurrent>()->cell)) {}

std::int64_t LayerSizes::projection_bytes(ElementType element) const {
  return kRecurrentWorkspaceBytes +
         round_up(Type{sum_type(element), {frames(), directions, gate_rows}}.bytes(), 256)
             .constant();
}

ElementType sum_type(ElementType element) {
  return is_half(element) ? ElementType::kFloat32 : element;
}

bool is_isolated_zeros(const Value* value) {
  return value->defined_by<Broadcast>() != nullptr && is_zeros(value);
}

StackMemory::StackMemory(const Node& node, const RecurrentStack& stack,
                         const LoweringContext& context)
    : node_(node), stack_(stack), operands_(node.operands()), results_(node.results()) {
  const Graph* body = fusion_body(node, kRecurrentFusion);
  if (body == nullptr) return;
  operands_ = body->inputs();
  results_ = body->outputs();
  keep(stack.input.value, context);
  for (const Node* layer : stack.layers) {
    for (const Value* value : std::span(layer->operands()).subspan(Recurrent::kHidden)) {
      if (!is_isolated_zeros(value)) keep(value, context);
    }
  }
}

std::optional<int> StackMemory::operand_position(const Value* value) const {
  const auto found = std::ranges::find(operands_, value);
  if (found != operands_.end()) return static_cast<int>(found - operands_.begin());
  return value != nullptr && value->defined_by<Reshape>() != nullptr
             ? operand_position(value->source())
             : std::nullopt;
}

void StackMemory::keep(const Value* value, const LoweringContext& context) {
  if (!operand_position(value) && !kept_.contains(value) && is_weight(value)) {
    kept_[value] = context.packer->keep(node_, value);
  }
}

std::optional<Location> StackMemory::find(const NodePlanner& planner, const Value* value) const {
  if (const std::optional<int> position = operand_position(value)) {
    return planner.operand(*position);
  }
  if (const auto found = std::ranges::find(results_, value); found != results_.end()) {
    return planner.result(static_cast<int>(found - results_.begin()));
  }
  if (kept_.contains(value)) return planner.packed(kept_.at(value));
  return std::nullopt;
}

Location StackMemory::at(const NodePlanner& planner, const Value* value) const {
  if (const std::optional<Location> location = find(planner, value)) return *location;
  internal_error("a value of a recurrent stack is not in memory");
}

Argument StackMemory::pointer(const NodePlanner& planner, const Value* value) const {
  if (const std::optional<Location> location = find(planner, value)) return *location;
  return std::int64_t{0};
}

void StackMemory::append_shared_arguments(const NodePlanner& planner,
                                          std::vector<Argument>& arguments) const {
  const Node& first = *stack_.layers.front();
  const LayerSizes sizes(first, planner.sizes);
  arguments.push_back(pointer(planner, stack_.output ? stack_.output->value : nullptr));
  arguments.push_back(
      pointer(planner, stack_.op().has_lengths ? first.operands().back() : nullptr));
  arguments.emplace_back(sizes.steps);
  arguments.emplace_back(sizes.batch);
  // An alarm costs the call a launch, so a layer that cannot raise one passes zeros.
  arguments.push_back(
      stack_.op().has_lengths
          ? Argument(
                Alarm(first, "a sequence length is negative, or more than the number of steps"))
          : Argument(Extents(2)));

  const bool has_cell = stack_.op().cell == Cell::kLstm;
  for (const Node* layer : stack_.layers) {
    for (const Value* state : {layer->operand(Recurrent::kHidden),
                               has_cell ? layer->operand(Recurrent::kCellState) : nullptr,
                               layer->result(Recurrent::kFinalHidden),
                               has_cell ? layer->result(Recurrent::kFinalCellState) : nullptr}) {
      arguments.push_back(pointer(planner, state));
    }
  }
}

bool StackMemory::updates_state(int operand, int result) const {
  const Value* initial = operands_.at(operand);
  const Value* last = results_.at(result);
  const Node* layer = last->producer();
  return initial->has_one_use() && layer->as<Recurrent>() != nullptr &&
         last->index() != Recurrent::kSequence &&
         layer->operand(Recurrent::kHidden + last->index() - Recurrent::kFinalHidden) == initial;
}

Matmul weight_matmul(const NodePlanner& planner, ElementType element, Precision precision,
                     const std::array<std::int64_t, 3>& sizes) {
  constexpr double kLeastTensorCoreWork = 1 << 24;
  const auto [rows, columns, depth] = sizes;
  return {.operand_type = element,
          .result_type = sum_type(element),
          .batch = 1,
          .rows = rows,
          .columns = columns,
          .depth = depth,
          .tf32 = precision == Precision::kFast && element == ElementType::kFloat32 &&
                  static_cast<double>(rows) * static_cast<double>(columns * depth) >=
                      kLeastTensorCoreWork,
          .workspace = planner.scratch(),
          .workspace_bytes = kRecurrentWorkspaceBytes};
}

Location project_input(const NodePlanner& planner, const RecurrentStack& stack,
                       const StackMemory& memory, Precision precision,
                       std::optional<ElementType> type) {
  const Node& layer = *stack.layers.front();
  const LayerSizes sizes(layer, planner.sizes);
  const Location to = planner.scratch() + kRecurrentWorkspaceBytes;
  const std::int64_t columns = sizes.directions * sizes.gate_rows;
  if (sizes.frames() == 0) return to;
  if (sizes.inputs == 0) {
    planner.add(MemoryFill{to, sizes.projection_bytes(stack.element()) - kRecurrentWorkspaceBytes});
    return to;
  }
  Matmul matmul =
      weight_matmul(planner, stack.element(), precision, {sizes.frames(), columns, sizes.inputs});
  matmul.lhs = {memory.at(planner, stack.input.value), false, sizes.inputs};
  matmul.rhs = {memory.at(planner, layer.operand(Recurrent::kInputWeights)), true, sizes.inputs};
  matmul.result = {to, false, columns};
  matmul.result_type = type.value_or(matmul.result_type);
  planner.add(matmul);
  return to;
}

}  // namespace fuseline::cuda
