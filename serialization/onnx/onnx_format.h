// ONNX's protobuf encoding.
#pragma once

#include <filesystem>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "serialization/onnx/onnx_model.h"

namespace fuseline {

constexpr std::size_t kMostProtobufBytes = std::numeric_limits<int>::max();

// What a model needs and Fuseline lacks, a line each, so that all can be reported at once.
using Refusals = std::set<std::string>;

// What the plain structs cannot hold is added to `refusals`. Only a model in a file can have
// external data. Errors do not name the file.
OnnxModel read_model(const std::filesystem::path& file, Refusals& refusals);
OnnxModel parse_model(std::string_view bytes, Refusals& refusals);

struct NamedTensor {
  std::string name;  // May be empty.
  Tensor tensor;
};

// Unset if the bytes are not a TensorProto at all.
std::optional<NamedTensor> parse_tensor(std::string_view bytes, const std::filesystem::path& file);

std::string serialize_model(const OnnxModel& model);

}  // namespace fuseline
