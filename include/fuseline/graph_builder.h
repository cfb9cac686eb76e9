#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "fuseline/model.h"
#include "fuseline/tensor.h"

namespace fuseline {

/// Builds a model in code, from ONNX ops. Mistakes are reported by `build`.
///
///     GraphBuilder graph;
///     auto x = graph.input("x", ElementType::kFloat32, {"batch", 128});
///     auto y = graph.node("MatMul", {x, graph.constant(weight)});
///     graph.output("y", graph.node("Softmax", {y}, {{"axis", -1}}));
///     absl::StatusOr<Model> model = graph.build();
class GraphBuilder {
 public:
  /// A tensor in the graph that made it. `{}` stands for an optional input that is left out.
  class Value {
    friend class GraphBuilder;
    std::string name_;
  };

  /// A fixed size, or the name of one that each call chooses. Equal names mean equal sizes.
  using Size = std::variant<std::int64_t, std::string>;

  /// An ONNX attribute: `{"axis", -1}`, `{"mode", "edge"}`, `{"perm", {0, 2, 1}}`.
  struct Attribute {
    using Data = std::variant<std::int64_t, double, std::string, Tensor, std::vector<std::int64_t>,
                              std::vector<double>, std::vector<std::string>>;

    Attribute(std::string attribute, Data value)
        : name(std::move(attribute)), data(std::move(value)) {}
    template <class T>
    Attribute(std::string attribute, std::initializer_list<T> list) : name(std::move(attribute)) {
      using Number = std::conditional_t<std::is_integral_v<T>, std::int64_t, double>;
      using Item = std::conditional_t<std::is_arithmetic_v<T>, Number, std::string>;
      data = std::vector<Item>(list.begin(), list.end());
    }

    std::string name;
    Data data;
  };

  /// Ops have the meaning that they have in this version of ONNX's operator set.
  explicit GraphBuilder(int opset = 23);
  GraphBuilder(GraphBuilder&&) noexcept;
  GraphBuilder& operator=(GraphBuilder&&) noexcept;
  ~GraphBuilder();

  Value input(const std::string& name, ElementType type, const std::vector<Size>& shape);
  /// Copies a host tensor into the model.
  Value constant(const Tensor& value);
  /// A constant int64 vector, as ops take for axes and shapes.
  Value integers(const std::vector<std::int64_t>& values);

  /// Adds a node and returns its one output.
  Value node(const std::string& op, const std::vector<Value>& inputs,
             const std::vector<Attribute>& attributes = {});
  /// Adds a node with `count` outputs.
  std::vector<Value> node_with_outputs(int count, const std::string& op,
                                       const std::vector<Value>& inputs,
                                       const std::vector<Attribute>& attributes = {});

  void output(const std::string& name, const Value& value);

  /// The model so far, or the first mistake in it.
  [[nodiscard]] absl::StatusOr<Model> build() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace fuseline
