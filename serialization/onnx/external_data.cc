#include "serialization/onnx/external_data.h"

#include <algorithm>
#include <fstream>

#include "absl/strings/numbers.h"
#include "graph/host_tensor.h"
#include "serialization/files/files.h"

namespace fuseline {
namespace {

namespace fs = std::filesystem;

// Tied weights share a part of a file, but each is read on its own.
constexpr std::int64_t kMostTimesRead = 64;

bool lies_inside(const fs::path& path, const fs::path& folder) {
  return !folder.empty() && std::ranges::mismatch(folder, path).in1 == folder.end();
}

}  // namespace

fs::path ExternalData::find(const fs::path& location) const {
  constexpr const char* kOutside = "external data must lie inside the model's folder";
  std::error_code error;  // On an error, `canonical` gives an empty path.
  const fs::path folder = fs::canonical(fs::absolute(*owner_).parent_path(), error);
  if (!lies_inside((folder / location).lexically_normal(), folder)) invalid(kOutside);
  fs::path file = fs::canonical(folder / location, error);
  if (!fs::is_regular_file(file, error)) {
    throw Error(absl::StatusCode::kNotFound, "this external data file is missing");
  }
  if (!lies_inside(file, folder) &&
      !lies_inside(file, fs::canonical(*owner_, error).parent_path())) {
    invalid(kOutside);
  }
  return file;
}

std::vector<fs::path> ExternalData::files() const {
  std::vector<fs::path> files;
  files.reserve(bytes_read_.size());
  for (const auto& [file, bytes] : bytes_read_) files.push_back(file);
  return files;
}

Tensor ExternalData::read(const std::map<std::string, std::string>& fields, ElementType type,
                          const Extents& shape) {
  if (!owner_) invalid("it has external data, so the model must be loaded from its file");
  const auto number = [&](const char* key, std::int64_t value) {
    const auto field = fields.find(key);
    if (field != fields.end() && (!absl::SimpleAtoi(field->second, &value) || value < 0)) {
      invalid("'", field->second, "' is not a possible ", key);
    }
    return value;
  };
  if (!fields.contains("location")) invalid("its external data has no location");
  const fs::path location = fields.at("location");
  return naming_file(location, [&] {
    const fs::path path = find(location);
    const std::int64_t bytes = (Dim(element_count(shape)) * size_of(type)).constant();
    const std::int64_t offset = number("offset", 0);
    if (number("length", bytes) != bytes) {
      invalid("the length is ", fields.at("length"), " bytes, but the tensor takes ", bytes);
    }
    if (const std::string kind = recognize_file(read_file_start(path, 1024));
        kind.starts_with("a Git LFS")) {
      invalid("this is ", kind);
    }
    const auto size = static_cast<std::int64_t>(fs::file_size(path));
    if (bytes > size - offset) {
      invalid("the file has ", size, " bytes, too few for ", bytes, " at offset ", offset);
    }
    bytes_read_[path] += bytes;
    if (bytes_read_[path] / kMostTimesRead > size) {
      invalid("the model's tensors take more than ", kMostTimesRead, " times the file's ", size,
              " bytes");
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
