// What the three recurrent paths share on the host.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <unordered_map>

#include "backends/cuda/lowering.h"
#include "ops/fused/recurrent_stack.h"

namespace fuseline::cuda {

// The sequences that the persistent kernels multiply at once.
constexpr std::int64_t kRecurrentTileRows = 8;
// Fills what the blocks of a persistent kernel await from each other.
constexpr std::uint8_t kAwaitedByte = 0xFF;

// How many parts a persistent kernel gives each operand of this stack.
int stack_parts(const RecurrentStack& stack, const PassOptions& options);

// The members of a kernel's Config that every path has, as CUDA text.
std::string common_config(const RecurrentStack& stack);

// One parameter of a kernel's entry point, as "type name", for each of a layer's four states.
std::string state_parameters(int layer);
// Those four as a `States` initialiser.
std::string state_initializer(int layer);

// The sizes of a layer in one call. Throws if one that kernels hold in 32 bits is too large.
struct LayerSizes {
  LayerSizes(const Node& layer, const Sizes& sizes);

  std::int32_t steps;
  std::int32_t batch;
  std::int32_t inputs;
  std::int32_t hidden;
  std::int32_t directions;
  std::int64_t gate_rows;  // Gates times hidden units.

  [[nodiscard]] std::int64_t frames() const { return std::int64_t{steps} * batch; }
  [[nodiscard]] std::int64_t tiles() const { return ceil_div(batch, kRecurrentTileRows); }
  // How much of the scratch, from its start, `project_input` and `weight_matmul` use.
  [[nodiscard]] std::int64_t projection_bytes(ElementType element) const;
};

// The type of sums: float32, unless the elements are wider.
ElementType sum_type(ElementType element);

// Whether a bias or a state of a fusion's body is the zeros that a null pointer stands for.
bool is_isolated_zeros(const Value* value);

// Says where the values that a stack's layers use are in memory, whether the stack is a fusion's
// body or one node of the planned graph.
class StackMemory {
 public:
  // `node` is the fusion or the layer. Of a fusion's constants, it keeps the states and the
  // lengths.
  StackMemory(const Node& node, const RecurrentStack& stack, const LoweringContext& context);

  // Gives a weight of a fusion's body a place in memory, unless it has one as an operand.
  void keep(const Value* value, const LoweringContext& context);

  [[nodiscard]] Location at(const NodePlanner& planner, const Value* value) const;
  // A null pointer for no value, for a fusion's zeros, and for a result that it does not return.
  [[nodiscard]] Argument pointer(const NodePlanner& planner, const Value* value) const;

  // What every kernel's parameters end with: the sequence that leaves the stack, the members of
  // `Batch`, and those of each layer's `States`.
  void append_shared_arguments(const NodePlanner& planner, std::vector<Argument>& arguments) const;

  // Whether the result is the final state of the one layer that starts from the operand.
  [[nodiscard]] bool updates_state(int operand, int result) const;

 private:
  // Which operand `value` is, or is a Reshape of.
  [[nodiscard]] std::optional<int> operand_position(const Value* value) const;
  [[nodiscard]] std::optional<Location> find(const NodePlanner& planner, const Value* value) const;

  const Node& node_;
  RecurrentStack stack_;
  Values operands_;
  Values results_;
  std::unordered_map<const Value*, Location> kept_;
};

// A matmul of these rows, columns and depth into sums, without its matrices.
Matmul weight_matmul(const NodePlanner& planner, ElementType element, Precision precision,
                     const std::array<std::int64_t, 3>& sizes);

// Plans the matmul of the stack's input with the first layer's input weights, and returns where it
// will be: [directions,gates,hidden] sums a frame.
Location project_input(const NodePlanner& planner, const RecurrentStack& stack,
                       const StackMemory& memory, Precision precision,
                       std::optional<ElementType> type = {});

}  // namespace fuseline::cuda
