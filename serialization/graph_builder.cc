#include "fuseline/graph_builder.h"

#include <algorithm>

#include "graph/host_tensor.h"
#include "serialization/arrays/arrays.h"
#include "serialization/model_source.h"

namespace fuseline {
namespace {

Tensor copy_of_constant(const Tensor& tensor) {
  if (tensor.device() != Device::kCpu) invalid("a constant must be on the host");
  if (tensor.data() == nullptr && tensor.size() != 0) invalid("a constant has null data");
  return converted(tensor, tensor.type());
}

OnnxAttribute to_onnx_attribute(const GraphBuilder::Attribute::Data& data) {
  return std::visit(
      []<class T>(const T& value) -> OnnxAttribute {
        if constexpr (std::is_same_v<T, double>) {
          return static_cast<float>(value);
        } else if constexpr (std::is_same_v<T, std::vector<double>>) {
          return std::vector<float>(value.begin(), value.end());
        } else if constexpr (std::is_same_v<T, Tensor>) {
          return copy_of_constant(value);
        } else {
          return value;
        }
      },
      data);
}

// The graph where each open size is `size`, and each element that decides anything is `element`.
Graph import_with_guess(const Model& model, std::int64_t size, double element) {
  InputFacts facts;
  for (const DeclaredInput& input : declared_inputs(model)) {
    Extents& extents = facts.shapes[input.name];
    for (const Dim& axis : input.shape.value_or(Shape())) {
      extents.push_back(axis.is_constant() ? axis.constant() : size);
    }
  }
  while (true) {
    try {
      return import_graph(model, facts);
    } catch (const UnknownValues& need) {
      for (const DeclaredInput& input : declared_inputs(model)) {
        if (std::ranges::count(need.inputs, input.name) == 0) continue;
        const Extents& shape = facts.shapes.at(input.name);
        facts.values[input.name] =
            tensor_of_reals(input.element, shape, std::vector(element_count(shape), element));
      }
    }
  }
}

// ONNX wants each output's element type and rank stated, and only import can tell them. Where no
// graph serves all inputs, one for any inputs that work will do, less its sizes.
void declare_output_types(OnnxModel& onnx) {
  const auto declare = [&](const Graph& graph, bool with_sizes) {
    for (std::size_t i = 0; i < graph.outputs().size(); ++i) {
      const Type& type = graph.outputs()[i]->type();
      onnx.graph.outputs[i] = port_of(graph.output_names()[i], type);
      if (!with_sizes) onnx.graph.outputs[i].shape.emplace(type.rank(), std::string());
    }
  };
  const Model model = ModelAccess::create(onnx);
  try {
    declare(import_graph(model), true);
    return;
  } catch (const Error& error) {
    if (error.code() != absl::StatusCode::kFailedPrecondition) throw;
  }
  for (const std::int64_t size : {16, 2, 256, 1}) {
    for (const double element : {1, 0}) {
      const auto graph = guarded(
          [&]() -> absl::StatusOr<Graph> { return import_with_guess(model, size, element); });
      if (!graph.ok()) continue;
      declare(*graph, false);
      return;
    }
  }
}

}  // namespace

struct GraphBuilder::State {
  OnnxModel onnx;
  absl::Status first_mistake;
  int values = 0;

  Value new_value(const std::string& kind) {
    Value value;
    value.name_ = absl::StrCat(kind, "#", values++);
    return value;
  }

  template <class Body>
  void noting_mistakes(Body body) {
    first_mistake.Update(guarded([&] {
      body();
      return absl::OkStatus();
    }));
  }
};

GraphBuilder::GraphBuilder(int opset) : state_(std::make_unique<State>()) {
  state_->onnx.opsets[""] = opset;
}

GraphBuilder::GraphBuilder(GraphBuilder&&) noexcept = default;
GraphBuilder& GraphBuilder::operator=(GraphBuilder&&) noexcept = default;
GraphBuilder::~GraphBuilder() = default;

GraphBuilder::Value GraphBuilder::input(const std::string& name, ElementType type,
                                        const std::vector<Size>& shape) {
  state_->onnx.graph.inputs.push_back({name, type, shape});
  Value value;
  value.name_ = name;
  return value;
}

GraphBuilder::Value GraphBuilder::constant(const Tensor& value) {
  Value result = state_->new_value("constant");
  state_->noting_mistakes(
      [&] { state_->onnx.graph.initializers[result.name_] = copy_of_constant(value); });
  return result;
}

GraphBuilder::Value GraphBuilder::integers(const std::vector<std::int64_t>& values) {
  return constant(tensor_of_integers(ElementType::kInt64, {std::ssize(values)}, values));
}

GraphBuilder::Value GraphBuilder::node(const std::string& op, const std::vector<Value>& inputs,
                                       const std::vector<Attribute>& attributes) {
  return node_with_outputs(1, op, inputs, attributes).front();
}

std::vector<GraphBuilder::Value> GraphBuilder::node_with_outputs(
    int count, const std::string& op, const std::vector<Value>& inputs,
    const std::vector<Attribute>& attributes) {
  OnnxNode& node = state_->onnx.graph.nodes.emplace_back(OnnxNode{.op = op});
  for (const Value& input : inputs) node.inputs.push_back(input.name_);
  state_->noting_mistakes([&] {
    for (const auto& [name, data] : attributes) node.attributes[name] = to_onnx_attribute(data);
  });
  std::vector<Value> outputs;
  for (int i = 0; i < count; ++i) {
    node.outputs.push_back(outputs.emplace_back(state_->new_value(op)).name_);
  }
  return outputs;
}

void GraphBuilder::output(const std::string& name, const Value& value) {
  OnnxGraph& graph = state_->onnx.graph;
  if (name != value.name_) graph.nodes.push_back({"Identity", {value.name_}, {name}});
  graph.outputs.push_back({name});
}

absl::StatusOr<Model> GraphBuilder::build() const {
  if (!state_->first_mistake.ok()) return state_->first_mistake;
  return guarded([&]() -> absl::StatusOr<Model> {
    OnnxModel onnx = state_->onnx;
    declare_output_types(onnx);
    return ModelAccess::create(std::move(onnx));
  });
}

}  // namespace fuseline
