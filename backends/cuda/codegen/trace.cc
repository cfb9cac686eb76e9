// From a body to its loop nest. A walk from the outputs finds the indices at which each value is
// needed, and a walk from the inputs writes an instruction for each.
#include <algorithm>
#include <deque>
#include <memory>
#include <ranges>
#include <unordered_map>

#include "backends/cuda/codegen/loop_nest.h"
#include "ops/fused/loop_body.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/pointwise.h"
#include "ops/reduction.h"
#include "ops/source.h"

namespace fuseline::cuda {
namespace {

// A value at an index.
struct Demand {
  IndexMap map;
  std::vector<const Demand*> operands;
  int instruction = -1;
};

bool is_empty_value(const Value* value) { return element_count(value->shape()) == 0; }

bool is_stacked(const Value* value) {
  return value->producer() != nullptr && is_stack(*value->producer());
}

class NestTracer {
 public:
  // `rows` is the domain with the reduced axes at size 1. No other axis has that size.
  NestTracer(const Graph& body, const Shape& domain, const Shape& rows, bool has_accumulators)
      : body_(body),
        space_(domain),
        rows_(rows),
        row_(IndexMap::at(space_.identity().coordinates, rows)) {
    nest_.has_accumulators = has_accumulators;
    for (int axis = 0; axis < std::ssize(domain); ++axis) {
      nest_.is_last_axis_kept = rows[axis] != 1;
      (nest_.is_last_axis_kept ? nest_.kept : nest_.reduced).push_back(axis);
    }
  }

  [[nodiscard]] const std::optional<AxisCut>& wanted_cut() const { return space_.wanted_cut(); }

  LoopNest trace() {
    for (int result = 0; const Value* output : body_.outputs()) demand_output(result++, output);
    for (const Node* node : std::views::reverse(body_.nodes())) {
      if (is_empty_value(node->result())) continue;
      for (Demand& use : demands_[node->result()]) demand_operands(*node, use);
    }
    for (const Value* input : body_.inputs()) write(input);
    for (const Node* node : body_.nodes()) write(node->result());
    for (auto& [store, values] : stores_) {
      for (const Demand* value : values) store.values.push_back(value->instruction);
      nest_.stores.push_back(std::move(store));
    }
    nest_.variables = space_.variables();
    return std::move(nest_);
  }

 private:
  const Demand* demand(const Value* value, const IndexMap& map) {
    std::deque<Demand>& known = demands_[value];
    const auto same = std::ranges::find(known, map, &Demand::map);
    return same != known.end() ? &*same : &known.emplace_back(Demand{map});
  }

  const Demand* demand_whole(const Value* value) {
    return demand(value, space_.in_order(value->shape()));
  }

  void demand_output(int result, const Value* output) {
    const Dim count = element_count(output->shape());
    if (count == 0) return;
    if (nest_.has_accumulators && count == element_count(rows_)) {
      stores_.push_back({{result, row_.offset, {}, true},
                         {demand(output, space_.reshaped(row_, rows_, output->shape()))}});
    } else if (count == element_count(space_.domain())) {
      stores_.push_back({{result, space_.identity().offset}, {demand_whole(output)}});
    } else if (is_stacked(output) && !nest_.has_accumulators) {
      demand_fields(result, output->producer()->operands());
    } else {
      internal_error("the output ", output->type().to_string(), " is not over the domain ",
                     to_string(space_.domain()));
    }
  }

  void demand_fields(int result, const Values& fields) {
    nest_.has_fields = true;
    const std::int64_t count = std::ssize(fields);
    const std::int64_t width =
        std::min<std::int64_t>(count & -count, 16 / size_of(fields[0]->element()));
    for (std::int64_t i = 0; i < count; ++i) {
      if (i % width == 0) stores_.push_back({{result, space_.identity().offset * count + i}, {}});
      stores_.back().second.push_back(demand_whole(fields[i]));
    }
  }

  void demand_operands(const Node& node, Demand& use) {
    if (node.as<Gather>() != nullptr) {
      use.operands.push_back(demand(node.operand(1), space_.of_operand(node, 1, use.map)));
    } else if (node.as<Reduce>() == nullptr) {
      for (int i = 0; i < std::ssize(node.operands()); ++i) {
        use.operands.push_back(demand(node.operand(i), space_.of_operand(node, i, use.map)));
      }
    } else if (use.map.offset == row_.offset || !space_.is_strided(use.map.offset)) {
      use.operands.push_back(demand_whole(node.operand(0)));
    } else {
      internal_error("an accumulator is needed outside its row");
    }
  }

  void write(const Value* value) {
    for (Demand& use : demands_[value]) {
      std::optional<Instruction> instruction = instruction_for(value, use);
      if (!instruction) {
        use.instruction = use.operands.at(0)->instruction;
        continue;
      }
      instruction->type = value->element();
      instruction->node = value->producer();
      for (const Demand* operand : use.operands) {
        instruction->operands.push_back(operand->instruction);
      }
      use.instruction = static_cast<int>(nest_.instructions.size());
      nest_.instructions.push_back(*std::move(instruction));
    }
  }

  // Unset for an op that only moves its operand.
  static std::optional<Instruction> instruction_for(const Value* value, const Demand& use) {
    using enum Instruction::Kind;
    const Node* node = value->producer();
    const Tensor* constant = constant_of(value);
    if (is_empty_value(value)) return Instruction{kZero};
    if (constant != nullptr && constant->size() == 1) return Instruction{kLiteral};
    if (node == nullptr || constant != nullptr) {
      return Instruction{.kind = kLoad,
                         .source = value,
                         .index = use.map.offset,
                         .tests = use.map.tests,
                         .is_early = true};
    }
    if (is_elementwise(*node)) return Instruction{kCompute};
    if (node->as<Reduce>() != nullptr) return Instruction{kAccumulator};
    if (const auto* gather = node->as<Gather>()) {
      const Shape& shape = value->source()->shape();
      std::vector<Affine> coordinates = use.map.coordinates;
      coordinates[gather->axis] = {};
      return Instruction{.kind = kGather,
                         .source = value->source(),
                         .index = IndexMap::at(std::move(coordinates), shape).offset,
                         .tests = use.map.tests,
                         .step = dense_strides(shape)[gather->axis],
                         .extent = shape[gather->axis]};
    }
    if (node->as<Concat>() != nullptr) {
      Instruction choice = {kChoose};
      for (const Demand* part : std::span(use.operands).first(use.operands.size() - 1)) {
        choice.tests.push_back(part->map.tests.back());
      }
      return choice;
    }
    if (node->as<Iota>() != nullptr) return Instruction{.kind = kIndex, .index = use.map.offset};
    if (const auto* size = node->as<SizeValue>()) {
      return Instruction{.kind = kIndex, .index = {size->size}};
    }
    if (!is_loop_op(*node)) internal_error("a loop cannot hold ", node->op().name());
    return std::nullopt;
  }

  const Graph& body_;
  IndexSpace space_;
  Shape rows_;
  IndexMap row_;  // In `rows_`.
  std::unordered_map<const Value*, std::deque<Demand>> demands_;
  std::vector<std::pair<Store, std::vector<const Demand*>>> stores_;
  LoopNest nest_;
};

// An index is a record if the outputs are stacks of as many records. Beside an output of its own
// size, a stack is a Concat like any other.
Shape loop_domain(const Graph& body) {
  const Values& outputs = body.outputs();
  const auto plain = std::ranges::find_if_not(outputs, is_stacked);
  if (plain != outputs.end()) return (*plain)->shape();
  const Shape& records = outputs[0]->source()->shape();
  const bool agree = std::ranges::all_of(outputs, [&](const Value* stack) {
    return element_count(stack->source()->shape()) == element_count(records);
  });
  return agree ? records : outputs[0]->shape();
}

}  // namespace

LoopNest trace_loop_nest(const Graph& body) {
  const auto accumulator = std::ranges::find_if(body.nodes(), &Node::as<Reduce>);
  const bool has_accumulators = accumulator != body.nodes().end();
  Shape domain = has_accumulators ? (*accumulator)->operand(0)->shape() : loop_domain(body);
  Shape rows = has_accumulators ? (*accumulator)->result()->shape() : domain;
  for (auto axis = std::ssize(domain); axis-- > 0;) {
    if (domain[axis] != 1) continue;
    for (Shape* shape : {&domain, &rows}) shape->erase(shape->begin() + axis);
  }

  while (true) {
    NestTracer tracer(body, domain, rows, has_accumulators);
    LoopNest nest = tracer.trace();
    const std::optional<AxisCut>& cut = tracer.wanted_cut();
    if (!cut) {
      simplify(nest);
      return nest;
    }
    domain = cut->applied_to(std::move(domain));
    rows = cut->applied_to(std::move(rows));
  }
}

}  // namespace fuseline::cuda
