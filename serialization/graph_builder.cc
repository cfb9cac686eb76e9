#include "fuseline/graph_builder.h"

#include "graph/host_tensor.h"
#include "serialization/arrays.h"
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

// ONNX wants each output's type stated. Where the graph is not general, only import can tell it.
void declare_output_types(OnnxModel& onnx) {
  try {
    const Graph graph = import_graph(ModelAccess::create(onnx));
    for (std::size_t i = 0; i < graph.outputs().size(); ++i) {
      onnx.graph.outputs[i] = port_of(graph.output_names()[i], graph.outputs()[i]->type());
    }
  } catch (const Error& error) {
    if (error.code() != absl::StatusCode::kFailedPrecondition) throw;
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
