#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "graph/type.h"

namespace fuseline {

// Reads the tensors that a model, or a serialized tensor, keeps in files beside itself.
//
// Those files must lie inside the owner's folder. Links are followed first, and may also lead into
// the folder that the owner's own link leads to, as they do in a model hub's cache.
class ExternalData {
 public:
  // Without an `owner`, as for a model in memory, every read is an error.
  explicit ExternalData(std::optional<std::filesystem::path> owner) : owner_(std::move(owner)) {}

  // `fields` are the location, the offset and the length.
  Tensor read(const std::map<std::string, std::string>& fields, ElementType type,
              const Extents& shape);
  // The files that have been read.
  [[nodiscard]] std::vector<std::filesystem::path> files() const;

 private:
  [[nodiscard]] std::filesystem::path find(const std::filesystem::path& location) const;

  std::optional<std::filesystem::path> owner_;
  std::map<std::filesystem::path, std::int64_t> bytes_read_;
};

}  // namespace fuseline
