#include "serialization/import/region.h"

#include <algorithm>
#include <unordered_set>

#include "absl/strings/str_join.h"
#include "graph/host_tensor.h"
#include "ops/builder.h"
#include "ops/movement.h"
#include "ops/source.h"
#include "serialization/import/import.h"
#include "serialization/import/import_limits.h"

namespace fuseline {
namespace {

bool has_at_most(const Type& type, std::int64_t elements) {
  return is_static(type.shape) && element_count(type.shape).constant() <= elements;
}

bool reads_sizes(const Value* value) {
  const auto* slice = value->defined_by<Slice>();
  return !is_static(value->shape()) || value->defined_by<SizeValue>() != nullptr ||
         (slice != nullptr && !slice->start.is_constant());
}

}  // namespace

Graph Region::finish() {
  graph_.tidy();
  if (outer_ != nullptr) {
    for (const Dim& size : graph_.assumptions()) outer_->graph_.assume_nonnegative(size);
  }
  return std::move(graph_);
}

std::span<Node* const> Region::take_new_nodes() {
  return std::span(graph_.nodes()).subspan(std::exchange(nodes_taken_, graph_.nodes().size()));
}

Value* Region::capture(Value* value, const Region& owner) {
  if (&owner == this) return value;
  value = outer_->capture(value, owner);
  Value*& copy = copies_[value];
  if (copy != nullptr) return copy;
  if (const Tensor* tensor = constant_of(value)) {
    copy = Builder(graph_).constant(*tensor);
  } else if (const std::optional<Shape> elements = outer_->sizes_.find(value)) {
    copy = materialize_sizes(graph_, *elements, value->type());
  } else {
    copy = graph_.add_input(absl::StrCat("captured", captured_.size()), value->type());
    captured_.push_back(value);
    originals_[copy] = value;
  }
  return copy;
}

Value* Region::simplified(Value* value) {
  if (constant_of(value) != nullptr) return value;
  const std::optional<Shape> elements = sizes_.find(value);
  return elements ? materialize_sizes(graph_, *elements, value->type()) : value;
}

Tensor Region::known(Value* value) {
  if (const Tensor* tensor = constant_of(simplified(value))) return *tensor;
  const Dependencies dependencies = dependencies_of({value});
  const std::string problem = "a shape or a choice that must be known in advance depends on ";
  if (dependencies.on_loop_state) unsupported(problem, "the state of a loop");
  std::vector<std::string> names;
  for (const auto& [name, type] : dependencies.inputs) {
    if (!is_static(type.shape)) throw UnknownSize(absl::StrCat(problem, "input '", name, "'"));
    if (!has_at_most(type, kMostDecidingElements)) {
      unsupported(problem, "the data in input '", name, "', which has more than ",
                  kMostDecidingElements, " elements");
    }
    names.push_back(name);
  }
  if (!names.empty()) {
    throw UnknownValues(absl::StrCat(problem, "input '", absl::StrJoin(names, "', '"), "'"), names);
  }
  if (dependencies.on_sizes) throw UnknownSize(problem + "the sizes of the inputs");
  unsupported(problem, "a computation too large to do at import");
}

Shape Region::known_sizes(Value* value) {
  if (!is_integer(value->element())) invalid("expected integers, got ", value->type().to_string());
  if (std::optional<Shape> elements = sizes_.find(value)) return *std::move(elements);
  return shape_of(integers_of(known(value)));
}

bool Region::is_setting(const Value* value) const {
  constexpr int kMostElements = 4;
  const Dependencies dependencies = dependencies_of({value});
  return !dependencies.on_loop_state &&
         std::ranges::all_of(dependencies.inputs, [](const auto& input) {
           return !is_real(input.second.element) && has_at_most(input.second, kMostElements);
         });
}

Region::Dependencies Region::dependencies_of(std::vector<const Value*> pending) const {
  Dependencies found;
  std::vector<const Value*> outside;
  std::unordered_set<const Value*> seen;
  while (!pending.empty()) {
    const Value* value = pending.back();
    pending.pop_back();
    if (!seen.insert(value).second) continue;
    found.on_sizes |= reads_sizes(value);
    if (const Node* node = value->producer()) {
      pending.insert(pending.end(), node->operands().begin(), node->operands().end());
    } else if (outer_ == nullptr) {
      found.inputs.emplace_back(graph_.input_names()[value->index()], value->type());
    } else if (originals_.contains(value)) {
      outside.push_back(originals_.at(value));
    } else {
      found.on_loop_state = true;
    }
  }
  if (outside.empty()) return found;
  Dependencies outer = outer_->dependencies_of(std::move(outside));
  outer.on_sizes |= found.on_sizes;
  outer.on_loop_state |= found.on_loop_state;
  return outer;
}

}  // namespace fuseline
