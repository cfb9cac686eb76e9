#include "serialization/import/region.h"

#include <algorithm>
#include <unordered_set>

#include "absl/strings/str_join.h"
#include "graph/host_tensor.h"
#include "ops/builder.h"
#include "ops/random.h"
#include "ops/source.h"
#include "ops/symbols.h"
#include "serialization/import/import.h"
#include "serialization/import/import_limits.h"

namespace fuseline {
namespace {

bool has_at_most(const Type& type, std::int64_t elements) {
  return is_static(type.shape) && element_count(type.shape).constant() <= elements;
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
  if (dependencies.on_chance) unsupported(problem, "random numbers");
  // The branch is then picked, or the loop unrolled, which takes fewer graphs than the data would.
  if (!is_outermost() && !is_setting(value)) unsupported(problem, "data, in a branch or a loop");
  if (const std::set<std::string> symbols = data_symbols(dependencies); !symbols.empty()) {
    throw UnknownSize(problem + "a size that the data decides", Dim::symbol(*symbols.begin()));
  }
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
  if (!dependencies.symbols.empty()) throw UnknownSize(problem + "the sizes of the inputs");
  unsupported(problem, "a computation too large to do at import");
}

Shape Region::known_sizes(Value* value, const std::string& label) {
  if (!is_integer(value->element())) invalid("expected integers, got ", value->type().to_string());
  if (std::optional<Shape> elements = sizes_.find(value)) return *std::move(elements);
  if (constant_of(value) != nullptr || !is_outermost()) return shape_of(integers_of(known(value)));
  return sizes_.resolve(value, [&](Value* unknown) { return compute_sizes(unknown, label); });
}

Shape Region::compute_sizes(Value* value, const std::string& label) {
  const std::int64_t count = element_count(value->shape()).constant();
  if (count > kMostDecidingElements) {
    unsupported(count, " sizes that the data decides pass the limit of ", kMostDecidingElements);
  }
  const Dependencies dependencies = dependencies_of({value});
  const bool is_made_in_call = dependencies.on_chance || !data_symbols(dependencies).empty();
  ComputedSizes::Origin origin = {.is_data = is_made_in_call || !dependencies.inputs.empty()};
  const auto is_small_integer = [](const auto& input) {
    return !is_real(input.second.element) && has_at_most(input.second, kMostDecidingElements);
  };
  if (!is_made_in_call && std::ranges::all_of(dependencies.inputs, is_small_integer)) {
    for (const auto& [name, type] : dependencies.inputs) origin.settings.push_back(name);
  }
  Builder builder(graph_, label);
  Value* wide = builder.cast(value, ElementType::kInt64);
  Shape sizes;
  for (std::int64_t i = 0; i < count; ++i) {
    Value* element = count == 1 ? wide : builder.slice(builder.reshape(wide, {count}), 0, i, 1);
    sizes.push_back(computed_.define(graph_, builder.reshape(element, {}), label, origin));
  }
  return sizes;
}

bool Region::is_setting(const Value* value) const {
  constexpr int kMostElements = 4;
  const Dependencies dependencies = dependencies_of({value});
  return !dependencies.on_loop_state && !dependencies.on_chance &&
         data_symbols(dependencies).empty() &&
         std::ranges::all_of(dependencies.inputs, [](const auto& input) {
           return !is_real(input.second.element) && has_at_most(input.second, kMostElements);
         });
}

std::set<std::string> Region::data_symbols(const Dependencies& dependencies) const {
  std::set<std::string> symbols;
  for (const std::string& name : dependencies.symbols) {
    symbols.merge(computed_.data_symbols(Dim::symbol(name)));
  }
  return symbols;
}

Region::Dependencies Region::dependencies_of(std::vector<const Value*> pending) const {
  Dependencies found;
  std::vector<const Value*> outside;
  std::unordered_set<const Value*> seen;
  while (!pending.empty()) {
    const Value* value = pending.back();
    pending.pop_back();
    if (!seen.insert(value).second) continue;
    for (const Dim& size : value->shape()) found.symbols.merge(size.symbols());
    if (const Node* node = value->producer()) {
      found.symbols.merge(symbols_of(*node));
      found.on_chance |= draws_random_numbers(*node);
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
  outer.symbols.merge(found.symbols);
  outer.on_chance |= found.on_chance;
  outer.on_loop_state |= found.on_loop_state;
  return outer;
}

}  // namespace fuseline
