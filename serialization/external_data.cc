#include "serialization/external_data.h"

#include <algorithm>
#include <fstream>

#include "absl/strings/numbers.h"
#include "graph/host_tensor.h"
#include "serialization/files.h"

namespace fuseline {
namespace {

// Links are followed first, so that none can lead out of the folder.
std::filesystem::path file_inside(const std::filesystem::path& folder,
                                  const std::filesystem::path& location) {
  std::error_code error;
  const std::filesystem::path root = std::filesystem::canonical(folder, error);
  const auto require_inside = [&](const std::filesystem::path& path) {
    if (error || std::ranges::mismatch(root, path).in1 != root.end()) {
      invalid("external data must lie inside the model's folder");
    }
  };
  require_inside((root / location).lexically_normal());
  std::filesystem::path file = std::filesystem::canonical(root / location, error);
  if (error || !std::filesystem::is_regular_file(file, error)) {
    throw Error(absl::StatusCode::kNotFound, "this external data file is missing");
  }
  require_inside(file);
  return file;
}

}  // namespace

Tensor read_external_data(const std::filesystem::path& folder,
                          const std::map<std::string, std::string>& fields, ElementType type,
                          const Extents& shape) {
  const auto number = [&](const char* key, std::int64_t value) {
    const auto field = fields.find(key);
    if (field != fields.end() && (!absl::SimpleAtoi(field->second, &value) || value < 0)) {
      invalid("'", field->second, "' is not a possible ", key);
    }
    return value;
  };
  if (!fields.contains("location")) invalid("its external data has no location");
  const std::filesystem::path location = fields.at("location");
  return naming_file(location, [&] {
    const std::filesystem::path path = file_inside(folder, location);
    const std::int64_t bytes = (Dim(element_count(shape)) * size_of(type)).constant();
    const std::int64_t offset = number("offset", 0);
    if (number("length", bytes) != bytes) {
      invalid("the length is ", fields.at("length"), " bytes, but the tensor takes ", bytes);
    }
    if (const std::string kind = recognize_file(read_file_start(path, 1024));
        kind.find("Git LFS") != std::string::npos) {
      invalid("this is ", kind);
    }
    const auto size = static_cast<std::int64_t>(std::filesystem::file_size(path));
    if (bytes > size - offset) {
      invalid("the file has ", size, " bytes, too few for ", bytes, " at offset ", offset);
    }
    Tensor tensor = host_tensor(type, shape);
    std::ifstream file(path, std::ios::binary);
    if (!file.seekg(offset).read(static_cast<char*>(tensor.data()), bytes)) {
      invalid("cannot read the file");
    }
    return tensor;
  });
}

}  // namespace fuseline
