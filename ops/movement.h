// Ops that move elements without looking at them.
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"

namespace fuseline {

// The same elements in the same order. Where equal counts cannot be proven, whoever adds the node
// records them as assumptions of the graph.
struct Reshape {
  Shape shape;

  static constexpr OpTraits kTraits = {.only_moves = true};
  static std::string name() { return "Reshape"; }
  [[nodiscard]] std::string attributes() const { return to_string(shape); }
  [[nodiscard]] Types infer(const Types& operands) const;
  static void evaluate(const Evaluation& evaluation);
};

// Axis i of the result is axis `permutation[i]` of the operand.
struct Transpose {
  std::vector<int> permutation;

  static constexpr OpTraits kTraits = {.only_moves = true};
  static std::string name() { return "Transpose"; }
  [[nodiscard]] std::string attributes() const;
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
};

// Elements start, start + step, ... along one axis, `size` of them. All must exist; where that
// cannot be proven, whoever adds the node records it as an assumption of the graph.
struct Slice {
  int axis;
  Dim start;
  Dim size;
  std::int64_t step = 1;

  static constexpr OpTraits kTraits = {.only_moves = true};
  static std::string name() { return "Slice"; }
  [[nodiscard]] std::string attributes() const;
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
};

// Repeats the operand along its axes of size 1. The rank stays.
struct Broadcast {
  Shape shape;

  static constexpr OpTraits kTraits = {.only_moves = true};
  static std::string name() { return "Broadcast"; }
  [[nodiscard]] std::string attributes() const { return to_string(shape); }
  [[nodiscard]] Types infer(const Types& operands) const;
  static void evaluate(const Evaluation& evaluation);
};

struct Concat {
  int axis;

  static constexpr OpTraits kTraits = {.only_moves = true};
  static std::string name() { return "Concat"; }
  [[nodiscard]] std::string attributes() const { return absl::StrCat("axis=", axis); }
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
};

inline bool only_moves(const Node& node) { return node.op().traits().only_moves; }

// `items` in the order that a Transpose with `permutation` gives.
template <class List>
List permuted(const List& items, const std::vector<int>& permutation) {
  List result;
  result.reserve(permutation.size());
  for (const int index : permutation) result.push_back(items.at(index));
  return result;
}

// Whether transposing `shape` leaves its elements in the same order.
bool keeps_order(const Shape& shape, std::vector<int> permutation);

std::vector<int> identity_permutation(int rank);
std::vector<int> inverse_permutation(const std::vector<int>& permutation);

}  // namespace fuseline
