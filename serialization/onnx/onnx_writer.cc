#include "graph/error.h"
#include "onnx_schema.pb.h"
#include "serialization/onnx/onnx_format.h"

namespace fuseline {
namespace {

void write_graph(const OnnxGraph& graph, proto::GraphProto& message);

void write_tensor(const Tensor& tensor, proto::TensorProto& message) {
  message.set_data_type(onnx_code_of(tensor.type()));
  message.mutable_dims()->Assign(tensor.shape().begin(), tensor.shape().end());
  message.set_raw_data(tensor.data(), tensor.size_bytes());
}

// Writes each alternative of OnnxAttribute, and returns its type.
struct AttributeWriter {
  using Message = proto::AttributeProto;
  Message& message;

  Message::AttributeType operator()(std::int64_t value) const {
    message.set_i(value);
    return Message::INT;
  }
  Message::AttributeType operator()(float value) const {
    message.set_f(value);
    return Message::FLOAT;
  }
  Message::AttributeType operator()(const std::string& value) const {
    message.set_s(value);
    return Message::STRING;
  }
  Message::AttributeType operator()(const Tensor& value) const {
    write_tensor(value, *message.mutable_t());
    return Message::TENSOR;
  }
  Message::AttributeType operator()(const std::shared_ptr<const OnnxGraph>& value) const {
    write_graph(*value, *message.mutable_g());
    return Message::GRAPH;
  }
  Message::AttributeType operator()(const std::vector<std::int64_t>& values) const {
    message.mutable_ints()->Assign(values.begin(), values.end());
    return Message::INTS;
  }
  Message::AttributeType operator()(const std::vector<float>& values) const {
    message.mutable_floats()->Assign(values.begin(), values.end());
    return Message::FLOATS;
  }
  Message::AttributeType operator()(const std::vector<std::string>& values) const {
    message.mutable_strings()->Assign(values.begin(), values.end());
    return Message::STRINGS;
  }
  Message::AttributeType operator()(const AttributeReference& reference) const {
    message.set_ref_attr_name(reference.name);
    return static_cast<Message::AttributeType>(reference.type);
  }
};

void write_attributes(const OnnxAttributes& attributes,
                      google::protobuf::RepeatedPtrField<proto::AttributeProto>& messages) {
  for (const auto& [name, value] : attributes) {
    proto::AttributeProto& message = *messages.Add();
    message.set_name(name);
    message.set_type(std::visit(AttributeWriter{message}, value));
  }
}

void write_node_message(const OnnxNode& node, proto::NodeProto& message) {
  message.set_op_type(node.op);
  message.mutable_input()->Assign(node.inputs.begin(), node.inputs.end());
  message.mutable_output()->Assign(node.outputs.begin(), node.outputs.end());
  write_attributes(node.attributes, *message.mutable_attribute());
  if (!node.name.empty()) message.set_name(node.name);
  if (!node.domain.empty()) message.set_domain(node.domain);
  if (!node.overload.empty()) message.set_overload(node.overload);
}

void write_port(const OnnxPort& port, proto::ValueInfoProto& message) {
  message.set_name(port.name);
  if (!port.element) return;
  proto::TypeProto::Tensor& type = *message.mutable_type()->mutable_tensor_type();
  type.set_elem_type(onnx_code_of(*port.element));
  if (!port.shape) return;
  proto::TensorShapeProto& shape = *type.mutable_shape();
  for (const OnnxSize& size : *port.shape) {
    proto::TensorShapeProto::Dimension& axis = *shape.add_dim();
    if (const auto* fixed = std::get_if<std::int64_t>(&size)) {
      axis.set_dim_value(*fixed);
    } else if (const auto& name = std::get<std::string>(size); !name.empty()) {
      axis.set_dim_param(name);
    }
  }
}

void write_graph(const OnnxGraph& graph, proto::GraphProto& message) {
  message.set_name("graph");
  for (const OnnxPort& port : graph.inputs) write_port(port, *message.add_input());
  for (const OnnxPort& port : graph.optional_inputs) write_port(port, *message.add_input());
  for (const OnnxPort& port : graph.outputs) write_port(port, *message.add_output());
  for (const OnnxNode& node : graph.nodes) write_node_message(node, *message.add_node());
  for (const auto& [name, tensor] : graph.initializers) {
    proto::TensorProto& initializer = *message.add_initializer();
    initializer.set_name(name);
    write_tensor(tensor, initializer);
  }
}

template <class Message>
void write_opsets(const Opsets& opsets, Message& message) {
  for (const auto& [domain, version] : opsets) {
    proto::OperatorSetIdProto& opset = *message.add_opset_import();
    opset.set_domain(domain);
    opset.set_version(version);
  }
}

void write_function(const std::array<std::string, 3>& key, const OnnxFunction& function,
                    proto::FunctionProto& message) {
  const auto& [domain, name, overload] = key;
  message.set_domain(domain);
  message.set_name(name);
  if (!overload.empty()) message.set_overload(overload);
  for (const OnnxPort& port : function.body.inputs) message.add_input(port.name);
  for (const OnnxPort& port : function.body.outputs) message.add_output(port.name);
  for (const OnnxNode& node : function.body.nodes) write_node_message(node, *message.add_node());
  message.mutable_attribute()->Assign(function.attributes.begin(), function.attributes.end());
  write_attributes(function.defaults, *message.mutable_attribute_proto());
  write_opsets(function.opsets, message);
}

}  // namespace

std::string serialize_model(const OnnxModel& model) {
  constexpr int kIrVersion = 10;  // The first that has all the fields of OnnxModel.
  proto::ModelProto message;
  message.set_ir_version(kIrVersion);
  message.set_producer_name("fuseline");
  write_opsets(model.opsets, message);
  write_graph(model.graph, *message.mutable_graph());
  for (const auto& [key, function] : model.functions) {
    write_function(key, function, *message.add_functions());
  }
  for (const auto& [key, value] : model.metadata) {
    proto::StringStringEntryProto& entry = *message.add_metadata_props();
    entry.set_key(key);
    entry.set_value(value);
  }
  if (message.ByteSizeLong() > kMostProtobufBytes) {
    unsupported("the model takes ", message.ByteSizeLong(),
                " bytes, and one ONNX file holds 2 GiB");
  }
  return message.SerializeAsString();
}

}  // namespace fuseline
