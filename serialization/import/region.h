#pragma once

#include <span>
#include <unordered_map>

#include "graph/graph.h"
#include "serialization/import/computed_sizes.h"
#include "serialization/import/size_tracker.h"

namespace fuseline {

// An IR graph under construction, the model's own or a body nested in it, and what import knows of
// its values.
class Region {
 public:
  explicit Region(ComputedSizes& computed) : computed_(computed) {}
  explicit Region(Region* outer) : outer_(outer), computed_(outer->computed_) {}
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  Graph& graph() { return graph_; }
  ComputedSizes& computed_sizes() { return computed_; }
  [[nodiscard]] bool is_outermost() const { return outer_ == nullptr; }
  // The tidy graph. Its assumptions become the outer region's too.
  Graph finish();
  // The nodes added since the last call.
  std::span<Node* const> take_new_nodes();

  // A value of `owner`, which is this region or one around it, as a value of this region. Anything
  // but a constant or a size becomes a further input.
  Value* capture(Value* value, const Region& owner);
  // The outer region's values for those inputs, in order.
  [[nodiscard]] const Values& captured() const { return captured_; }

  // `value` in its plainest form: where it follows from sizes, without the arithmetic that gave it.
  Value* simplified(Value* value);

  // The elements of `value`, if they follow from sizes and constants alone.
  std::optional<Shape> find_sizes(const Value* value) { return sizes_.find(value); }
  // Throws UnknownSize or UnknownValues where facts about the inputs would help.
  Tensor known(Value* value);
  // The elements of integers. In the outermost region, those that follow from data become sizes
  // that the graph computes, named after `label`. In a body they must be `known`.
  Shape known_sizes(Value* value, const std::string& label);
  // Whether `value` follows from constants, sizes and integer inputs of a few elements. Those are
  // settings, such as a sample rate, which are worth a graph for each value.
  [[nodiscard]] bool is_setting(const Value* value) const;

  // Where the places of the non-zero elements of `x` are kept, once found. Exporters search a mask
  // anew for each tensor that it indexes, and the results should have one size.
  Value*& places_in(const Value* x) { return places_[x]; }

 private:
  struct Dependencies {
    std::set<std::string> symbols;
    bool on_chance = false;
    bool on_loop_state = false;
    std::vector<std::pair<std::string, Type>> inputs;
  };

  [[nodiscard]] Dependencies dependencies_of(std::vector<const Value*> pending) const;
  [[nodiscard]] std::set<std::string> data_symbols(const Dependencies& dependencies) const;
  Shape compute_sizes(Value* value, const std::string& label);

  Region* outer_ = nullptr;
  ComputedSizes& computed_;
  Graph graph_;
  std::size_t nodes_taken_ = 0;
  SizeTracker sizes_{graph_};
  Values captured_;
  std::unordered_map<const Value*, Value*> copies_;     // Of the outer region's values.
  std::unordered_map<const Value*, Value*> originals_;  // Of the captured inputs.
  std::unordered_map<const Value*, Value*> places_;
};

}  // namespace fuseline
