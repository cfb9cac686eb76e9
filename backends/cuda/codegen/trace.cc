// From a body to its loop nest. A walk from the outputs finds the indices at which each value is
// needed, and a walk from the inputs writes an instruction for each.
#include <algorithm>
#include <deque>
#include <memory>
#include <ranges>
#include <unordered_map>

#include "backends/cuda/codegen/element_index.h"
#include "backends/cuda/codegen/loop_nest.h"
#include "ops/fused/loop_body.h"
#include "ops/movement.h"
#include "ops/pointwise.h"
#include "ops/reduction.h"
#include "ops/source.h"

namespace fuseline::cuda {
namespace {

struct DomainAxis {
  Dim extent;
  bool is_reduced;
};

// A value at an index.
struct Demand {
  ElementIndex place;
  std::vector<const Demand*> operands;
  std::vector<IndexTest> choices;  // Between the operands of a Concat.
  int instruction = -1;
};

bool is_empty_value(const Value* value) { return element_count(value->shape()) == 0; }

bool is_stacked(const Value* value) {
  return value->producer() != nullptr && is_stack(*value->producer());
}

class NestTracer {
 public:
  NestTracer(const Graph& body, const std::vector<DomainAxis>& axes, bool has_accumulators)
      : body_(body) {
    nest_.has_accumulators = has_accumulators;
    std::vector<Affine> all;
    std::vector<Affine> kept;
    for (const auto& [extent, is_reduced] : axes) {
      const int id = static_cast<int>(space_.variables.size());
      space_.variables.push_back({extent});
      (is_reduced ? nest_.reduced : nest_.kept).push_back(id);
      nest_.is_last_axis_kept = !is_reduced;
      all.push_back(Affine::variable(id));
      domain_.push_back(extent);
      kept.push_back(Affine::variable(id));
      rows_.push_back(is_reduced ? 1 : extent);
    }
    element_ = ElementIndex::at(std::move(all), domain_);
    row_ = ElementIndex::at(std::move(kept), rows_);
  }

  [[nodiscard]] const std::optional<AxisCut>& wanted_cut() const { return space_.wanted_cut; }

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
    nest_.variables = space_.variables;
    return std::move(nest_);
  }

 private:
  const Demand* demand(const Value* value, const ElementIndex& place) {
    std::deque<Demand>& known = demands_[value];
    const auto same = std::ranges::find_if(known, [&](const Demand& other) {
      return other.place.offset == place.offset && other.place.tests == place.tests;
    });
    return same != known.end() ? &*same : &known.emplace_back(Demand{place});
  }

  const Demand* demand_whole(const Value* value) {
    return demand(value, space_.reshape(element_, domain_, value->shape()));
  }

  void demand_output(int result, const Value* output) {
    const Dim count = element_count(output->shape());
    if (count == 0) return;
    if (nest_.has_accumulators && count == element_count(rows_)) {
      stores_.push_back({{result, row_.offset, {}, true},
                         {demand(output, space_.reshape(row_, rows_, output->shape()))}});
    } else if (count == element_count(domain_)) {
      stores_.push_back({{result, element_.offset}, {demand_whole(output)}});
    } else if (is_stacked(output) && !nest_.has_accumulators) {
      demand_fields(result, output->producer()->operands());
    } else {
      internal_error("the output ", output->type().to_string(), " is not over the domain ",
                     to_string(domain_));
    }
  }

  void demand_fields(int result, const Values& fields) {
    nest_.has_fields = true;
    const std::int64_t count = std::ssize(fields);
    const std::int64_t width =
        std::min<std::int64_t>(count & -count, 16 / size_of(fields[0]->element()));
    for (std::int64_t i = 0; i < count; ++i) {
      if (i % width == 0) stores_.push_back({{result, element_.offset * count + i}, {}});
      stores_.back().second.push_back(demand_whole(fields[i]));
    }
  }

  void demand_operands(const Node& node, Demand& use) {
    if (node.as<Concat>() != nullptr) {
      demand_parts(node, use);
    } else if (node.as<Reduce>() != nullptr) {
      if (use.place.offset != row_.offset && space_.is_affine(use.place.offset)) {
        internal_error("an accumulator is needed outside its row");
      }
      use.operands.push_back(demand_whole(node.operand(0)));
    } else {
      for (const Value* operand : node.operands()) {
        use.operands.push_back(demand(operand, operand_index(node, *operand, use.place)));
      }
    }
  }

  ElementIndex operand_index(const Node& node, const Value& operand, const ElementIndex& place) {
    const Shape& shape = node.result()->shape();
    if (node.as<Reshape>() != nullptr) {
      // Starting again from the axes undoes any digits that earlier reshapes needed.
      const bool is_whole = place.offset == element_.offset && place.tests.empty() &&
                            element_count(shape) == element_count(domain_);
      return is_whole ? space_.reshape(element_, domain_, operand.shape())
                      : space_.reshape(place, shape, operand.shape());
    }
    std::vector<Affine> coordinates = place.coordinates;
    if (const auto* transpose = node.as<Transpose>()) {
      coordinates = permuted(coordinates, inverse_permutation(transpose->permutation));
    } else if (const auto* slice = node.as<Slice>()) {
      coordinates[slice->axis] = coordinates[slice->axis] * slice->step + slice->start;
    } else if (operand.shape() == shape) {
      return place;
    }
    return ElementIndex::at(std::move(coordinates), operand.shape(), place.tests);
  }

  void demand_parts(const Node& node, Demand& use) {
    const int axis = node.as<Concat>()->axis;
    std::vector<Affine> coordinates = use.place.coordinates;
    for (const Value* part : node.operands()) {
      std::vector<IndexTest> tests = use.place.tests;
      if (!use.operands.empty()) tests.push_back({coordinates[axis], false});
      const Affine beyond = coordinates[axis] + (0 - part->shape()[axis]);
      if (use.operands.size() + 1 < node.operands().size()) {
        tests.push_back({beyond, true});
        use.choices.push_back(tests.back());
      }
      use.operands.push_back(
          demand(part, ElementIndex::at(coordinates, part->shape(), std::move(tests))));
      coordinates[axis] = beyond;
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
                         .index = use.place.offset,
                         .tests = use.place.tests,
                         .is_early = true};
    }
    if (is_elementwise(*node)) return Instruction{kCompute};
    if (node->as<Reduce>() != nullptr) return Instruction{kAccumulator};
    if (node->as<Concat>() != nullptr) return Instruction{.kind = kChoose, .tests = use.choices};
    if (node->as<Iota>() != nullptr) return Instruction{.kind = kIndex, .index = use.place.offset};
    if (const auto* size = node->as<SizeValue>()) {
      return Instruction{.kind = kIndex, .index = {size->size}};
    }
    if (!is_loop_op(*node)) internal_error("a loop cannot hold ", node->op().name());
    return std::nullopt;
  }

  const Graph& body_;
  IndexSpace space_;
  Shape domain_;
  Shape rows_;
  ElementIndex element_;  // In `domain_`.
  ElementIndex row_;      // In `rows_`.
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
  const Shape domain = has_accumulators ? (*accumulator)->operand(0)->shape() : loop_domain(body);
  std::vector<DomainAxis> axes;
  for (int axis = 0; axis < std::ssize(domain); ++axis) {
    if (domain[axis] == 1) continue;
    axes.push_back(
        {domain[axis], has_accumulators && (*accumulator)->result()->shape()[axis] == 1});
  }

  while (true) {
    NestTracer tracer(body, axes, has_accumulators);
    LoopNest nest = tracer.trace();
    const std::optional<AxisCut>& cut = tracer.wanted_cut();
    if (!cut) {
      simplify(nest);
      return nest;
    }
    axes[cut->axis].extent = cut->inner;
    axes.insert(axes.begin() + cut->axis, {cut->outer, axes[cut->axis].is_reduced});
  }
}

}  // namespace fuseline::cuda
