#include <algorithm>
#include <optional>

#include "ops/fused/recurrent_stack.h"
#include "ops/movement.h"
#include "ops/weights.h"
#include "passes/passes.h"

namespace fuseline {
namespace {

// Neighbouring elements of a value, in row-major order.
struct ElementRun {
  Value* source;
  std::int64_t start;
  std::int64_t count;
};

std::int64_t fixed_count(std::span<const Dim> shape) { return element_count(shape).constant(); }

// The same elements, in the earliest value of a weight's formula that has them side by side.
ElementRun origin_of(ElementRun run) {
  const Value* value = run.source;
  const auto is_outermost = [&](int axis) {
    return fixed_count(std::span(value->source()->shape()).first(axis)) == 1;
  };
  if (value->defined_by<Reshape>() != nullptr) {
    return origin_of({value->source(), run.start, run.count});
  }
  if (const auto* slice = value->defined_by<Slice>();
      slice != nullptr && slice->step == 1 && is_outermost(slice->axis)) {
    const Dim skipped = slice->start * dense_strides(value->shape())[slice->axis];
    return origin_of({value->source(), run.start + skipped.constant(), run.count});
  }
  if (const auto* concat = value->defined_by<Concat>();
      concat != nullptr && is_outermost(concat->axis)) {
    std::int64_t start = run.start;
    for (Value* part : value->producer()->operands()) {
      const std::int64_t size = fixed_count(part->shape());
      if (start >= 0 && start + run.count <= size) return origin_of({part, start, run.count});
      start -= size;
    }
  }
  return run;
}

// The origins of the `count` equal blocks that `value` is made of.
std::vector<ElementRun> block_origins(Value* value, int count) {
  const std::int64_t size = fixed_count(value->shape()) / count;
  std::vector<ElementRun> runs;
  runs.reserve(count);
  for (int block = 0; block < count; ++block)
    runs.push_back(origin_of({value, block * size, size}));
  return runs;
}

// Where the gates of the first direction's state weights lie, if they fill one piece of memory.
std::optional<GatePositions> stored_gate_positions(const Node& layer) {
  const Recurrent& op = *layer.as<Recurrent>();
  const int gates = gate_count(op.cell);
  std::vector<ElementRun> runs =
      block_origins(layer.operand(Recurrent::kStateWeights), op.directions() * gates);
  runs.resize(gates);
  const ElementRun first = std::ranges::min(runs, {}, &ElementRun::start);
  GatePositions places = kOnnxGatePositions;
  for (int gate = 0; gate < gates; ++gate) {
    const std::int64_t distance = runs[gate].start - first.start;
    if (runs[gate].source != first.source || distance % first.count != 0) return std::nullopt;
    places[gate] = static_cast<int>(distance / first.count);
  }
  return std::ranges::is_permutation(places, kOnnxGatePositions) ? std::optional(places)
                                                                 : std::nullopt;
}

// `value`, which is `sets` times all gates in ONNX's order, with each gate at its place instead.
Value* with_gates_placed(Builder& builder, Value* value, int sets, const Recurrent& op) {
  if (is_zeros(value)) return value;
  const int gates = gate_count(op.cell);
  const std::vector<ElementRun> blocks = block_origins(value, sets * gates);
  std::vector<ElementRun> placed(blocks.size());
  for (int block = 0; block < sets * gates; ++block) {
    placed[block - block % gates + op.gate_positions[block % gates]] = blocks[block];
  }
  std::vector<ElementRun> joined;
  for (const ElementRun& run : placed) {
    if (!joined.empty() && joined.back().source == run.source &&
        joined.back().start + joined.back().count == run.start) {
      joined.back().count += run.count;
    } else {
      joined.push_back(run);
    }
  }
  Values parts;
  for (const auto& [source, start, count] : joined) {
    parts.push_back(
        builder.slice(builder.reshape(source, {element_count(source->shape())}), 0, start, count));
  }
  return builder.reshape(builder.concat(parts, 0), value->shape());
}

bool may_move_gates(const Node& node) {
  const auto* op = node.as<Recurrent>();
  if (op == nullptr || op->gate_positions != kOnnxGatePositions || op->resets_first()) return false;
  return std::ranges::all_of(
      std::span(node.operands()).subspan(Recurrent::kInputWeights, 3),
      [](const Value* value) { return is_weight(value) && fixed_count(value->shape()) > 0; });
}

}  // namespace

void keep_gate_order(Graph& graph, PassContext& /*context*/) {
  for (const Node* layer : std::vector(graph.nodes())) {
    if (!may_move_gates(*layer)) continue;
    Recurrent op = *layer->as<Recurrent>();
    op.gate_positions = stored_gate_positions(*layer).value_or(kOnnxGatePositions);
    if (op.gate_positions == kOnnxGatePositions) continue;
    Builder builder(graph, layer->name());
    Values operands = layer->operands();
    for (const int index : {Recurrent::kInputWeights, Recurrent::kStateWeights, Recurrent::kBias}) {
      const int sets = op.directions() * (index == Recurrent::kBias ? 2 : 1);
      operands[index] = with_gates_placed(builder, operands[index], sets, op);
    }
    for (Value* result : builder.emit_all(op, operands)) {
      graph.replace_uses(layer->result(result->index()), result);
    }
  }
}

}  // namespace fuseline
