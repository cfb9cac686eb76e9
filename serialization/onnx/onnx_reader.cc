#include <google/protobuf/io/zero_copy_stream_impl.h>

#include <bit>
#include <cstring>
#include <fstream>

#include "graph/host_tensor.h"
#include "onnx_schema.pb.h"
#include "serialization/files/files.h"
#include "serialization/import/import_limits.h"
#include "serialization/onnx/external_data.h"
#include "serialization/onnx/onnx_format.h"
#include "serialization/onnx/split_model.h"

namespace fuseline {
namespace {

static_assert(std::endian::native == std::endian::little, "ONNX stores data little-endian");

bool parse_message(google::protobuf::MessageLite& message, std::string_view bytes) {
  return bytes.size() <= kMostProtobufBytes &&
         message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
}

template <class Items>
auto as_vector(const Items& items) {
  return std::vector(items.begin(), items.end());
}

template <class Entries>
std::map<std::string, std::string> as_map(const Entries& entries) {
  std::map<std::string, std::string> map;
  for (const auto& entry : entries) map[entry.key()] = entry.value();
  return map;
}

void require_data_size(std::int64_t held, ElementType type, const Extents& shape) {
  if (Dim(element_count(shape)) * size_of(type) != held) {
    invalid(name_of(type), to_string(shape), " does not match the ", held, " bytes of its data");
  }
}

// Where the data lies that a tensor's message does not hold itself.
struct DataPlaces {
  ExternalData external;
  std::vector<Tensor> split;  // As in SplitModel. Empty if `raw_data` is the data.
};

// Each item of `field` holds `bytes` bytes of the tensor, in its low bytes.
template <class Field>
Tensor tensor_from_field(const Field& field, int bytes, ElementType type, const Extents& shape) {
  const std::int64_t held = static_cast<std::int64_t>(field.size()) * bytes;
  require_data_size(held, type, shape);
  Tensor tensor = host_tensor(type, shape);
  auto* out = static_cast<char*>(tensor.data());
  if (held > 0 && bytes == sizeof(field[0])) {
    std::memcpy(tensor.data(), field.data(), held);
  } else {
    for (std::int64_t i = 0; i * bytes < held; ++i) {
      std::memcpy(out + i * bytes, field.data() + i, bytes);
    }
  }
  return tensor;
}

Tensor stored_tensor(const proto::TensorProto& message, DataPlaces& places) {
  const ElementType type = element_type_from_onnx(message.data_type());
  const Extents shape = as_vector(message.dims());
  if (shape.size() > kMostAxes) unsupported(shape.size(), " axes pass the limit of ", kMostAxes);
  if (message.data_location() == proto::TensorProto::EXTERNAL) {
    return places.external.read(as_map(message.external_data()), type, shape);
  }
  if (message.has_raw_data() && !places.split.empty()) {
    const Tensor& data = places.split.at(std::stoul(message.raw_data()));
    require_data_size(data.size(), type, shape);
    return Tensor::borrow(type, shape, data.data(), Device::kCpu, std::make_shared<Tensor>(data));
  }
  if (message.has_raw_data()) return tensor_from_field(message.raw_data(), 1, type, shape);
  const auto from = [&](const auto& field) {
    return tensor_from_field(field, size_of(type), type, shape);
  };
  switch (type) {
    case ElementType::kFloat32:
      return from(message.float_data());
    case ElementType::kFloat64:
      return from(message.double_data());
    case ElementType::kInt64:
      return from(message.int64_data());
    case ElementType::kUInt32:
    case ElementType::kUInt64:
      return from(message.uint64_data());
    default:
      return from(message.int32_data());
  }
}

Tensor read_tensor(const proto::TensorProto& message, DataPlaces& places) {
  Tensor tensor = stored_tensor(message, places);
  if (tensor.type() == ElementType::kBool) {
    for (std::int64_t i = 0; i < tensor.size(); ++i) set_integer(tensor, i, integer_at(tensor, i));
  }
  return tensor;
}

std::string canonical_domain(const std::string& domain) {
  return domain == "ai.onnx" ? "" : domain;
}

template <class Message>
Opsets read_opsets(const Message& message) {
  Opsets opsets;
  for (const auto& opset : message.opset_import()) {
    opsets[canonical_domain(opset.domain())] = opset.version();
  }
  return opsets;
}

// A subgraph may take and give sequences, and need not state their types.
OnnxPort read_port(const proto::ValueInfoProto& message, bool is_nested) {
  OnnxPort port = {.name = message.name()};
  if (message.type().has_sequence_type() && !is_nested) unsupported("unsupported type sequence");
  if (message.type().has_optional_type()) unsupported("unsupported type optional");
  if (message.type().has_map_type()) unsupported("unsupported type map");
  if (message.type().has_sparse_tensor_type()) unsupported("unsupported type sparse tensor");
  const proto::TypeProto::Tensor& type = message.type().tensor_type();
  if (type.elem_type() != 0) port.element = element_type_from_onnx(type.elem_type());
  if (!type.has_shape()) return port;
  port.shape.emplace();
  for (const auto& size : type.shape().dim()) {
    const bool is_fixed = size.has_dim_value() && size.dim_value() >= 0;
    port.shape->push_back(is_fixed ? OnnxSize(size.dim_value()) : OnnxSize(size.dim_param()));
  }
  return port;
}

void add_input_port(OnnxPort port, OnnxGraph& graph) {
  const auto initializer = graph.initializers.find(port.name);
  if (initializer == graph.initializers.end()) {
    graph.inputs.push_back(std::move(port));
    return;
  }
  OnnxPort& optional =
      graph.optional_inputs.emplace_back(port_of(port.name, type_of(initializer->second)));
  if (port.shape) optional.shape = std::move(port.shape);
}

// Some exporters count a Transpose's axes from the end, which a valid model may not.
void resolve_negative_perm(OnnxNode& node) {
  const auto perm = node.attributes.find("perm");
  if (node.op != "Transpose" || !node.domain.empty() || perm == node.attributes.end()) return;
  if (auto* axes = std::get_if<Extents>(&perm->second)) {
    for (std::int64_t& axis : *axes) {
      if (axis < 0 && axis >= -std::ssize(*axes)) axis += std::ssize(*axes);
    }
  }
}

class ModelReader {
 public:
  ModelReader(DataPlaces places, Refusals& refusals)
      : places_(std::move(places)), refusals_(refusals) {}

  OnnxModel read(const proto::ModelProto& message) {
    OnnxModel model = {.graph = read(message.graph(), false),
                       .opsets = read_opsets(message),
                       .metadata = as_map(message.metadata_props())};
    for (const proto::FunctionProto& function : message.functions()) {
      model.functions[{canonical_domain(function.domain()), function.name(), function.overload()}] =
          read(function);
    }
    model.external_files = places_.external.files();
    return model;
  }

 private:
  // Runs `body`, which reads `what`. Goes on past something unsupported.
  template <class Body>
  void reading(const char* what, const std::string& name, Body body) {
    try {
      body();
    } catch (const Error& error) {
      if (error.code() != absl::StatusCode::kUnimplemented) {
        throw Error(error.code(), absl::StrCat(what, " '", name, "': ", error.what()));
      }
      if (reasons_.insert(error.what()).second) {
        refusals_.insert(absl::StrCat(error.what(), " (", what, " '", name, "')"));
      }
    }
  }

  OnnxGraph read(const proto::GraphProto& message, bool is_nested) {
    OnnxGraph graph;
    if (message.sparse_initializer_size() > 0) refusals_.insert("unsupported sparse initializers");
    for (const proto::TensorProto& tensor : message.initializer()) {
      Tensor& value = graph.initializers[tensor.name()];
      reading("tensor", tensor.name(), [&] { value = read_tensor(tensor, places_); });
    }
    for (const proto::ValueInfoProto& input : message.input()) {
      reading("input", input.name(), [&] { add_input_port(read_port(input, is_nested), graph); });
    }
    for (const proto::ValueInfoProto& output : message.output()) {
      reading("output", output.name(),
              [&] { graph.outputs.push_back(read_port(output, is_nested)); });
    }
    for (const proto::NodeProto& node : message.node()) graph.nodes.push_back(read(node));
    return graph;
  }

  OnnxFunction read(const proto::FunctionProto& message) {
    OnnxFunction function = {.attributes = as_vector(message.attribute()),
                             .defaults = read_attributes(message.attribute_proto()),
                             .opsets = read_opsets(message)};
    for (const std::string& name : message.input()) function.body.inputs.push_back({name});
    for (const std::string& name : message.output()) function.body.outputs.push_back({name});
    for (const proto::NodeProto& node : message.node()) function.body.nodes.push_back(read(node));
    return function;
  }

  OnnxNode read(const proto::NodeProto& message) {
    OnnxNode node = {.op = message.op_type(),
                     .inputs = as_vector(message.input()),
                     .outputs = as_vector(message.output()),
                     .attributes = read_attributes(message.attribute()),
                     .name = message.name(),
                     .domain = canonical_domain(message.domain()),
                     .overload = message.overload(),
                     .scopes = as_map(message.metadata_props())["pkg.torch.onnx.name_scopes"]};
    resolve_negative_perm(node);
    return node;
  }

  template <class Messages>
  OnnxAttributes read_attributes(const Messages& messages) {
    OnnxAttributes attributes;
    for (const proto::AttributeProto& message : messages) {
      reading("attribute", message.name(), [&] { attributes[message.name()] = read(message); });
    }
    return attributes;
  }

  OnnxAttribute read(const proto::AttributeProto& message) {
    if (!message.ref_attr_name().empty()) {
      return AttributeReference{message.ref_attr_name(), message.type()};
    }
    switch (message.type()) {
      case proto::AttributeProto::INT:
        return message.i();
      case proto::AttributeProto::FLOAT:
        return message.f();
      case proto::AttributeProto::STRING:
        return message.s();
      case proto::AttributeProto::TENSOR:
        return read_tensor(message.t(), places_);
      case proto::AttributeProto::GRAPH:
        return std::make_shared<const OnnxGraph>(read(message.g(), true));
      case proto::AttributeProto::INTS:
        return as_vector(message.ints());
      case proto::AttributeProto::FLOATS:
        return as_vector(message.floats());
      case proto::AttributeProto::STRINGS:
        return as_vector(message.strings());
      default:
        unsupported("unsupported attribute type ",
                    proto::AttributeProto::AttributeType_Name(message.type()));
    }
  }

  DataPlaces places_;
  Refusals& refusals_;
  // Each is reported once, with the first thing that it is true of.
  std::set<std::string> reasons_;
};

// `start` holds the first of the input's bytes.
OnnxModel decode_model(google::protobuf::io::ZeroCopyInputStream& input, std::size_t bytes,
                       std::string_view start, ExternalData external, Refusals& refusals) {
  std::optional<SplitModel> split = split_model(input, static_cast<int>(bytes));
  proto::ModelProto message;
  if (!split || !parse_message(message, std::exchange(split->outline, {})) ||
      !message.has_graph()) {
    if (bytes == 0) invalid("expected an ONNX model, but it is empty");
    const std::string kind = recognize_file(start);
    if (!kind.empty()) invalid("expected an ONNX model, but this is ", kind);
    invalid("expected an ONNX model, but this is something else, or one that is truncated");
  }
  return ModelReader({std::move(external), std::move(split->data)}, refusals).read(message);
}

OnnxModel decode_model(std::string_view bytes, ExternalData external, Refusals& refusals) {
  if (bytes.size() > kMostProtobufBytes) {
    invalid("the model is larger than the limit of ", kMostProtobufBytes, " bytes");
  }
  google::protobuf::io::ArrayInputStream input(bytes.data(), static_cast<int>(bytes.size()));
  return decode_model(input, bytes.size(), bytes, std::move(external), refusals);
}

}  // namespace

OnnxModel read_model(const std::filesystem::path& file, Refusals& refusals) {
  constexpr int kBlockBytes = 256 << 10;
  std::error_code no_size;
  const std::size_t bytes = std::filesystem::file_size(file, no_size);
  std::ifstream stream;
  if (!no_size && bytes <= kMostProtobufBytes) stream.open(file, std::ios::binary);
  if (!stream.is_open()) {
    // A pipe has to be read first. For anything else, this says what is wrong.
    return decode_model(read_file(file, kMostProtobufBytes), ExternalData(file), refusals);
  }
  google::protobuf::io::IstreamInputStream input(&stream, kBlockBytes);
  return decode_model(input, bytes, "", ExternalData(file), refusals);
}

OnnxModel parse_model(std::string_view bytes, Refusals& refusals) {
  return decode_model(bytes, ExternalData(std::nullopt), refusals);
}

std::optional<NamedTensor> parse_tensor(std::string_view bytes, const std::filesystem::path& file) {
  proto::TensorProto message;
  if (!parse_message(message, bytes) || !message.has_data_type()) return std::nullopt;
  DataPlaces places = {ExternalData(file), {}};
  return NamedTensor{message.name(), read_tensor(message, places)};
}

}  // namespace fuseline
