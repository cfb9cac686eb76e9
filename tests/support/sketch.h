#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "backends/device.h"
#include "ops/builder.h"
#include "tests/support/conformance.h"

namespace fuseline {

// A graph under construction, with open sizes `n` and `m`.
class Sketch : public Builder {
 public:
  Sketch() : Sketch(std::make_unique<Graph>()) {}

  Value* input(ElementType type, Shape shape) {
    return graph().add_input(absl::StrCat("x", graph().inputs().size()), {type, std::move(shape)});
  }
  void output(Value* value) {
    graph().add_output(absl::StrCat("y", graph().outputs().size()), value);
  }
  Value* apply(PointwiseKind kind, Value* x) { return pointwise(kind, {x}); }

  // Checks it at each pair of `n` and `m`.
  void check(const std::vector<std::pair<int, int>>& sizes,
             std::source_location where = std::source_location::current()) {
    std::vector<InputSpec> specs;
    for (const auto& [rows, columns] : sizes) {
      specs.push_back({.sizes = {{"n", rows}, {"m", columns}}});
    }
    check_on(std::move(specs), where);
  }
  void check_on(std::vector<InputSpec> specs,
                std::source_location where = std::source_location::current()) {
    graph().tidy();
    expect_conforms(graph(), std::move(specs), {.allow_nan = allow_nan}, where);
  }

  // The graph as optimised for `target`.
  Graph optimized(const Target& target) {
    Graph copy = graph().clone();
    optimize(copy, {.target = target});
    return copy;
  }

  const Dim n = Dim::symbol("n");
  const Dim m = Dim::symbol("m");
  bool allow_nan = false;

 private:
  explicit Sketch(std::unique_ptr<Graph> graph) : Builder(*graph), owned_(std::move(graph)) {}

  std::unique_ptr<Graph> owned_;
};

}  // namespace fuseline
