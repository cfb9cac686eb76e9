#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace fuseline {

/// An ONNX model with its weights in memory. Immutable, and cheap to copy.
class Model {
 public:
  /// Reads a model, and any external data beside it. Names every unsupported op at once.
  static absl::StatusOr<Model> load(const std::filesystem::path& path);
  /// Parses a serialized model that has no external data.
  static absl::StatusOr<Model> from_bytes(std::span<const std::byte> bytes);

  /// Writes the model as ONNX. On failure, an existing file is left as it was. It is an error if
  /// that file is read-only, or holds this model's external data.
  [[nodiscard]] absl::Status save(const std::filesystem::path& path) const;

  /// The inputs that every call must give.
  [[nodiscard]] std::vector<std::string> input_names() const;
  /// The inputs that have an initializer, which a call may give in its place.
  [[nodiscard]] std::vector<std::string> optional_input_names() const;
  [[nodiscard]] std::vector<std::string> output_names() const;

  /// The library's own view of the model; it has no public members.
  class Source;

 private:
  friend struct ModelAccess;
  explicit Model(std::shared_ptr<const Source> source) : source_(std::move(source)) {}

  std::shared_ptr<const Source> source_;
};

}  // namespace fuseline
