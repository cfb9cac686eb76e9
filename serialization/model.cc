#include "fuseline/model.h"

#include "absl/strings/str_join.h"
#include "serialization/files/files.h"
#include "serialization/import/checks.h"
#include "serialization/import/import_limits.h"
#include "serialization/model_source.h"

namespace fuseline {
namespace {

DeclaredInput declare_input(const OnnxPort& port) {
  if (!port.element) invalid("input '", port.name, "' has no element type");
  DeclaredInput input = {port.name, *port.element};
  if (!port.shape) return input;
  if (port.shape->size() > kMostAxes) {
    unsupported("input '", port.name, "' has ", port.shape->size(), " axes; the limit is ",
                kMostAxes);
  }
  Shape& shape = input.shape.emplace();
  for (const OnnxSize& size : *port.shape) {
    if (const auto* fixed = std::get_if<std::int64_t>(&size)) {
      if (*fixed < 0) invalid("input '", port.name, "' has the negative size ", *fixed);
      shape.emplace_back(*fixed);
      continue;
    }
    // Some exporters write one placeholder for all the sizes that they do not know.
    const auto& name = std::get<std::string>(size);
    const bool is_unnamed = name.empty() || name == "?" || name == "None" || name == "-1";
    shape.push_back(is_unnamed ? unnamed_size(port.name, shape.size()) : Dim::symbol(name));
  }
  return input;
}

std::vector<std::string> port_names(const std::vector<OnnxPort>& ports) {
  std::vector<std::string> names;
  names.reserve(ports.size());
  for (const OnnxPort& port : ports) names.push_back(port.name);
  return names;
}

}  // namespace

Model ModelAccess::create(OnnxModel onnx, Refusals refusals) {
  find_unsupported(onnx, refusals);
  if (!refusals.empty()) unsupported(absl::StrJoin(refusals, "; "));
  if (onnx.opsets.empty()) invalid("the model names no opset; is it truncated?");
  if (onnx.graph.outputs.empty()) invalid("the model has no outputs");
  order_nodes(onnx.graph);
  for (auto& [key, function] : onnx.functions) order_nodes(function.body);

  auto source = std::make_shared<Model::Source>();
  for (const OnnxPort& port : onnx.graph.inputs) source->inputs.push_back(declare_input(port));
  for (const OnnxPort& port : onnx.graph.optional_inputs) {
    source->optional_inputs.push_back(declare_input(port));
  }
  source->onnx = std::move(onnx);
  return Model(std::move(source));
}

absl::StatusOr<Model> Model::load(const std::filesystem::path& path) {
  return guarded([&]() -> absl::StatusOr<Model> {
    return naming_file(path, [&] {
      // Checkpoints are often too large to be worth reading first.
      const std::string kind = recognize_file(read_file_start(path, 1024));
      if (!kind.empty()) invalid("expected an ONNX model, but this is ", kind);
      Refusals refusals;
      OnnxModel onnx = read_model(path, refusals);
      return ModelAccess::create(std::move(onnx), std::move(refusals));
    });
  });
}

absl::StatusOr<Model> Model::from_bytes(std::span<const std::byte> bytes) {
  return guarded([&]() -> absl::StatusOr<Model> {
    Refusals refusals;
    OnnxModel onnx =
        parse_model({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, refusals);
    return ModelAccess::create(std::move(onnx), std::move(refusals));
  });
}

absl::Status Model::save(const std::filesystem::path& path) const {
  return guarded([&] {
    for (const std::filesystem::path& weights : source_->onnx.external_files) {
      require_other_file(path, weights, "the model's external data");
    }
    replace_file(path, serialize_model(source_->onnx));
    return absl::OkStatus();
  });
}

std::vector<std::string> Model::input_names() const {
  return port_names(source_->onnx.graph.inputs);
}

std::vector<std::string> Model::optional_input_names() const {
  return port_names(source_->onnx.graph.optional_inputs);
}

std::vector<std::string> Model::output_names() const {
  return port_names(source_->onnx.graph.outputs);
}

}  // namespace fuseline
