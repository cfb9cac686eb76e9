#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "graph/graph.h"

namespace fuseline {

// Follows the contents of the small integer and bool tensors in a growing graph, as symbolic sizes.
// This is how Shape, and the arithmetic that exporters do on it, happens at import.
class SizeTracker {
 public:
  explicit SizeTracker(Graph& graph) : graph_(graph) {}

  // The elements of `value`, if they follow from sizes and constants alone.
  std::optional<Shape> find(const Value* value);

  // The elements of integers in any case. It follows the arithmetic back to the values that only
  // running the graph can tell, and has `read` give sizes for those.
  Shape resolve(Value* value, const std::function<Shape(Value*)>& read);

 private:
  std::optional<Shape> follow(Value* value, const std::function<Shape(Value*)>& read, int depth);
  [[nodiscard]] std::optional<Shape> contents_of(const Value* value) const;
  std::optional<Shape> compute(const Node& node);

  Graph& graph_;
  std::size_t nodes_seen_ = 0;
  std::unordered_map<const Value*, Shape> contents_;
};

// A tensor of this static type with these elements.
Value* materialize_sizes(Graph& graph, const Shape& elements, const Type& type);

}  // namespace fuseline
