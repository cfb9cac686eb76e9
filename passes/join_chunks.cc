// A model that works through an axis a chunk at a time has the same ops once for each chunk, and
// concatenates or sums their results. This writes those ops once, for the whole axis.
#include <algorithm>
#include <map>
#include <numeric>

#include "ops/contract.h"
#include "ops/movement.h"
#include "passes/passes.h"

namespace fuseline {
namespace {

Values operands_at(const Values& parts, int index) {
  Values operands;
  for (const Value* part : parts) operands.push_back(part->source(index));
  return operands;
}

bool are_one_value(const Values& parts) {
  return std::ranges::count(parts, parts.front()) == std::ssize(parts);
}

// Whether one op makes `a` and `b`, but for the sizes that follow from a chunk's.
bool are_made_alike(const Value* a, const Value* b) {
  const Node* first = a->producer();
  const Node* second = b->producer();
  if (first == nullptr || second == nullptr || first->results().size() != 1 ||
      a->element() != b->element() || first->op().name() != second->op().name() ||
      first->operands().size() != second->operands().size()) {
    return false;
  }
  return first->as<Reshape>() != nullptr || first->as<Slice>() != nullptr ||
         first->as<Broadcast>() != nullptr || first->op().attributes() == second->op().attributes();
}

bool are_made_alike(const Values& parts) {
  return std::ranges::all_of(parts, [&](const Value* x) { return are_made_alike(parts[0], x); });
}

// The shape of the concatenation, if there is one.
std::optional<Shape> joined_shape(const Values& parts, int axis) {
  Shape joined = parts.front()->shape();
  Dim extent = 0;
  for (const Value* part : parts) {
    if (part->rank() != std::ssize(joined)) return std::nullopt;
    joined[axis] = part->shape()[axis];
    if (part->shape() != joined) return std::nullopt;
    extent = extent + joined[axis];
  }
  joined[axis] = extent;
  return joined;
}

Dim count_before(const Value* value, int axis) {
  return element_count(Shape(value->shape().begin(), value->shape().begin() + axis));
}

// Each method gives null if it cannot do without the parts. What it built until then is dead.
class ChunkJoiner {
 public:
  explicit ChunkJoiner(Graph& graph) : graph_(graph) {}

  Value* concatenation(const Values& parts, int axis) {
    const std::pair key = {std::vector(parts.begin(), parts.end()), axis};
    if (!joined_.contains(key)) {
      Value* whole = ++depth_ < kDeepest ? join(parts, axis) : nullptr;
      --depth_;
      joined_[key] = whole;
    }
    return joined_[key];
  }

  Value* sum(const Values& terms) {
    if (are_one_value(terms) || !are_made_alike(terms) || !is_real(terms[0]->element())) {
      return nullptr;
    }
    const Node& node = *terms.front()->producer();
    if (const auto* op = node.as<Contract>(); op != nullptr && !op->is_scaled()) {
      for (const char letter : op->summed()) {
        if (Value* whole = contraction(terms, letter)) return whole;
      }
    } else if (const auto* op = node.as<Reduce>(); op != nullptr && op->kind == ReduceKind::kSum) {
      for (const int axis : op->axes) {
        if (Value* whole = repeat(node, {concatenation(operands_at(terms, 0), axis)})) return whole;
      }
    } else if (node.as<Reshape>() != nullptr || node.as<Transpose>() != nullptr ||
               node.as<Cast>() != nullptr) {
      const Values inner = operands_at(terms, 0);
      if (std::ranges::count(inner, inner[0]->type(), &Value::type) == std::ssize(inner)) {
        return repeat(node, {sum(inner)});
      }
    }
    return nullptr;
  }

 private:
  static constexpr int kDeepest = 256;

  Value* emit(const Node& like, const Op& op, const Values& operands) {
    if (std::ranges::count(operands, nullptr) > 0) return nullptr;
    return graph_.add(op, operands, like.name())->result();
  }
  Value* repeat(const Node& node, const Values& operands) {
    return emit(node, node.op(), operands);
  }

  Value* join(const Values& parts, int axis) {
    if (are_one_value(parts) || !are_made_alike(parts)) return nullptr;
    const std::optional<Shape> shape = joined_shape(parts, axis);
    if (!shape) return nullptr;
    const Node& node = *parts.front()->producer();
    const auto through = [&](int operand_axis) {
      return repeat(node, {concatenation(operands_at(parts, 0), operand_axis)});
    };
    if (node.as<Slice>() != nullptr) return slices(parts, axis);
    if (node.as<Reshape>() != nullptr) return reshapes(parts, axis, *shape);
    if (const auto* op = node.as<Transpose>()) return through(op->permutation[axis]);
    if (const auto* op = node.as<Contract>()) return contraction(parts, op->result[axis]);
    if (const auto* op = node.as<Reduce>()) {
      return std::ranges::count(op->axes, axis) == 0 ? through(axis) : nullptr;
    }
    if (node.as<Softmax>() != nullptr || node.as<Normalize>() != nullptr) {
      return axis != std::ssize(*shape) - 1 ? through(axis) : nullptr;
    }
    const auto* concat = node.as<Concat>();
    const bool broadcasts = node.as<Broadcast>() != nullptr;
    if (!is_elementwise(node) && !broadcasts && (concat == nullptr || concat->axis == axis)) {
      return nullptr;
    }
    Values operands;
    for (int i = 0; i < std::ssize(node.operands()); ++i) {
      operands.push_back(broadcast_operand(parts, i, axis, concat == nullptr));
    }
    return broadcasts ? emit(node, Broadcast{*shape}, operands) : repeat(node, operands);
  }

  // One that all parts share, with size 1 along the axis, serves the whole as it is.
  Value* broadcast_operand(const Values& parts, int index, int axis, bool may_broadcast) {
    const Values operands = operands_at(parts, index);
    if (may_broadcast && are_one_value(operands) && operands[0]->shape()[axis] == 1) {
      return operands[0];
    }
    const auto extent = [&](const Value* x) { return x->shape()[axis]; };
    return std::ranges::equal(operands, parts, {}, extent, extent) ? concatenation(operands, axis)
                                                                   : nullptr;
  }

  Value* slices(const Values& parts, int axis) {
    const Node& node = *parts.front()->producer();
    const Values sources = operands_at(parts, 0);
    Slice whole = *node.as<Slice>();
    if (whole.axis != axis) {
      const bool are_equal = std::ranges::all_of(parts, [&](const Value* part) {
        return part->producer()->op().attributes() == whole.attributes();
      });
      return are_equal ? repeat(node, {concatenation(sources, axis)}) : nullptr;
    }
    if (!are_one_value(sources)) return nullptr;
    whole.size = 0;
    for (const Value* part : parts) {
      const Slice& next = *part->defined_by<Slice>();
      if (next.axis != axis || next.step != 1 || next.start != whole.start + whole.size) {
        return nullptr;
      }
      whole.size = whole.size + next.size;
    }
    const bool is_all = whole.start == 0 && whole.size == sources[0]->shape()[axis];
    return is_all ? sources[0] : emit(node, whole, {sources[0]});
  }

  // The parts interleave in the same way along any axis that has as many elements before it.
  Value* reshapes(const Values& parts, int axis, const Shape& shape) {
    const Values sources = operands_at(parts, 0);
    for (int before = 0; before < sources[0]->rank(); ++before) {
      if (count_before(sources[0], before) != count_before(parts[0], axis)) continue;
      if (Value* whole = concatenation(sources, before)) {
        return emit(*parts[0]->producer(), Reshape{shape}, {whole});
      }
    }
    return nullptr;
  }

  Value* contraction(const Values& parts, char letter) {
    const Node& node = *parts.front()->producer();
    const Contract& op = *node.as<Contract>();
    Values operands;
    for (const std::string* letters : {&op.lhs, &op.rhs}) {
      const Values sides = operands_at(parts, static_cast<int>(operands.size()));
      const std::size_t axis = letters->find(letter);
      Value* shared = are_one_value(sides) ? sides[0] : nullptr;
      operands.push_back(axis == std::string::npos ? shared
                                                   : concatenation(sides, static_cast<int>(axis)));
    }
    return repeat(node, operands);
  }

  Graph& graph_;
  std::map<std::pair<std::vector<Value*>, int>, Value*> joined_;
  int depth_ = 0;
};

// Appends what `value` is concatenated from. An assignment to a slice is a Concat of the new part
// and of slices of the earlier whole, so those are followed where they begin and end with its
// parts.
void list_parts(Value* value, int axis, Values& parts) {
  const auto is_concat = [&](const Value* x) {
    return x->defined_by<Concat>() != nullptr && x->defined_by<Concat>()->axis == axis;
  };
  Values inner;
  if (is_concat(value)) inner = value->producer()->operands();
  if (const auto* slice = value->defined_by<Slice>();
      slice != nullptr && slice->axis == axis && slice->step == 1 && is_concat(value->source())) {
    const Dim end = slice->start + slice->size;
    Dim at = 0;
    for (Value* part : value->source()->producer()->operands()) {
      if (at == end) break;
      if (at == slice->start || !inner.empty()) inner.push_back(part);
      at = at + part->shape()[axis];
    }
    if (at != end) inner.clear();
  }
  if (inner.empty()) parts.push_back(value);
  for (Value* part : inner) list_parts(part, axis, parts);
}

bool is_running_sum(const Value* value) {
  return is_pointwise(value, PointwiseKind::kAdd) && value->has_one_use() && !value->is_output() &&
         is_pointwise(value->users().front()->result(), PointwiseKind::kAdd) &&
         value->users().front()->operand(0) == value;
}

// The terms of ((a + b) + c) + ..., in order.
Values terms_of(Value* sum) {
  Values terms;
  do {
    terms.push_back(sum->source(1));
    sum = sum->source(0);
  } while (is_running_sum(sum));
  terms.push_back(sum);
  std::ranges::reverse(terms);
  return terms;
}

// The same sum with each run of partial sums as one term, or null if it has no such run.
Value* with_runs_joined(const Node& node, ChunkJoiner& joiner, Graph& graph) {
  const Values terms = terms_of(node.result());
  Values kept;
  for (auto begin = terms.begin(); begin != terms.end();) {
    const auto end = std::find_if_not(begin + 1, terms.end(), [&](const Value* term) {
      return term->type() == (*begin)->type() && are_made_alike(*begin, term);
    });
    Value* whole = joiner.sum({begin, end});
    kept.push_back(whole != nullptr ? whole : *begin);
    begin = whole != nullptr ? end : begin + 1;
  }
  if (kept.size() == terms.size()) return nullptr;
  Builder builder(graph, node.name());
  return std::accumulate(kept.begin() + 1, kept.end(), kept.front(),
                         [&](Value* sum, Value* term) { return builder.add(sum, term); });
}

Value* joined(const Node& node, Graph& graph) {
  ChunkJoiner joiner(graph);
  if (const auto* concat = node.as<Concat>()) {
    Values parts;
    list_parts(node.result(), concat->axis, parts);
    return joiner.concatenation(parts, concat->axis);
  }
  const bool ends_sum = node.results().size() == 1 &&
                        is_pointwise(node.result(), PointwiseKind::kAdd) &&
                        !is_running_sum(node.result());
  return ends_sum ? with_runs_joined(node, joiner, graph) : nullptr;
}

}  // namespace

void join_chunks(Graph& graph, PassContext& /*context*/) {
  // Chunks may be alike only once a loop within each has been joined.
  for (bool changed = true; std::exchange(changed, false);) {
    merge_duplicates(graph);
    const std::vector<Node*> nodes = graph.nodes();
    for (const Node* node : nodes) {
      if (Value* whole = joined(*node, graph)) {
        graph.replace_uses(node->result(), whole);
        changed = true;
      }
    }
    graph.tidy();
  }
}

}  // namespace fuseline
