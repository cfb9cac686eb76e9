#include "serialization/onnx/split_model.h"

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/wire_format_lite.h>

#include <array>

#include "graph/host_tensor.h"
#include "onnx_schema.pb.h"

namespace fuseline {
namespace {

using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;

// The messages that can lead to a tensor's data, and that data.
enum class Encoded : std::uint8_t { kModel, kFunction, kGraph, kNode, kAttribute, kTensor, kData };

struct EncodedField {
  Encoded owner;
  int number;
  Encoded contents;
};

// Unset for a field that leads to no tensor's data.
std::optional<Encoded> contents_of_field(Encoded owner, std::uint32_t tag) {
  using enum Encoded;
  constexpr auto kFields = std::to_array<EncodedField>({
      {kModel, proto::ModelProto::kGraphFieldNumber, kGraph},
      {kModel, proto::ModelProto::kFunctionsFieldNumber, kFunction},
      {kFunction, proto::FunctionProto::kNodeFieldNumber, kNode},
      {kFunction, proto::FunctionProto::kAttributeProtoFieldNumber, kAttribute},
      {kGraph, proto::GraphProto::kNodeFieldNumber, kNode},
      {kGraph, proto::GraphProto::kInitializerFieldNumber, kTensor},
      {kNode, proto::NodeProto::kAttributeFieldNumber, kAttribute},
      {kAttribute, proto::AttributeProto::kGFieldNumber, kGraph},
      {kAttribute, proto::AttributeProto::kTFieldNumber, kTensor},
      {kTensor, proto::TensorProto::kRawDataFieldNumber, kData},
      // Packed floats are encoded as raw data is.
      {kTensor, proto::TensorProto::kFloatDataFieldNumber, kData},
  });
  for (const auto& [message, number, contents] : kFields) {
    if (message == owner &&
        tag == WireFormatLite::MakeTag(number, WireFormatLite::WIRETYPE_LENGTH_DELIMITED)) {
      return contents;
    }
  }
  return std::nullopt;
}

// Reads the next `bytes` bytes, which encode a `kind`, and gives what stands for them in `outline`.
bool split_encoded(CodedInputStream& input, Encoded kind, int bytes, std::string& outline,
                   std::vector<Tensor>& data) {
  if (kind == Encoded::kData) {
    outline = std::to_string(data.size());
    return input.ReadRaw(data.emplace_back(host_tensor(ElementType::kUInt8, {bytes})).data(),
                         bytes);
  }
  const auto [limit, depth_left] = input.IncrementRecursionDepthAndPushLimit(bytes);
  if (depth_left < 0) return false;
  google::protobuf::io::StringOutputStream sink(&outline);
  google::protobuf::io::CodedOutputStream output(&sink);
  while (const std::uint32_t tag = input.ReadTag()) {
    const std::optional<Encoded> contents = contents_of_field(kind, tag);
    if (!contents) {
      if (!WireFormatLite::SkipField(&input, tag, &output)) return false;
      continue;
    }
    int length = 0;
    std::string inner;
    if (!input.ReadVarintSizeAsInt(&length) || length > input.BytesUntilLimit() ||
        !split_encoded(input, *contents, length, inner, data)) {
      return false;
    }
    WireFormatLite::WriteBytes(contents == Encoded::kData ? proto::TensorProto::kRawDataFieldNumber
                                                          : WireFormatLite::GetTagFieldNumber(tag),
                               inner, &output);
  }
  return input.BytesUntilLimit() == 0 && input.DecrementRecursionDepthAndPopLimit(limit);
}

}  // namespace

std::optional<SplitModel> split_model(google::protobuf::io::ZeroCopyInputStream& input, int bytes) {
  CodedInputStream coded(&input);
  SplitModel model;
  if (!split_encoded(coded, Encoded::kModel, bytes, model.outline, model.data)) return std::nullopt;
  return model;
}

}  // namespace fuseline
