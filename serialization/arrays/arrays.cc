#include "serialization/arrays/arrays.h"

#include <cmath>
#include <list>

#include "absl/strings/strip.h"
#include "graph/host_tensor.h"
#include "graph/interpret.h"
#include "ops/pointwise.h"
#include "serialization/arrays/npy.h"
#include "serialization/arrays/zip_archive.h"
#include "serialization/files/files.h"
#include "serialization/onnx/onnx_format.h"

namespace fuseline {
namespace {

[[noreturn]] void fail_expecting(const char* expected, std::string_view contents) {
  const std::string kind = contents.empty() ? "empty" : recognize_file(contents);
  invalid("expected ", expected, ", but this is ", kind.empty() ? "something else" : kind);
}

bool is_npz(std::string_view contents) {
  return contents.starts_with("PK\5\6") || recognize_file(contents) == "a ZIP archive";
}

Tensors parse_npz(std::string_view contents,
                  const std::function<bool(const std::string&)>& is_wanted = nullptr) {
  Tensors tensors;
  for (auto& entry : unzip(contents)) {
    const std::string name(absl::StripSuffix(entry.first, ".npy"));
    if (is_wanted && !is_wanted(name)) continue;
    tensors[name] =
        naming_file(entry.first, [&] { return parse_npy(std::exchange(entry.second, {})); });
  }
  return tensors;
}

// A tensor as a .npy file, which shares its data unless that is bfloat16.
class NpyFile {
 public:
  explicit NpyFile(const Tensor& tensor)
      : tensor_(tensor.type() == ElementType::kBFloat16 ? converted(tensor, ElementType::kFloat32)
                                                        : tensor),
        preamble_(npy_preamble(tensor_)) {}

  [[nodiscard]] std::vector<std::string_view> pieces() const {
    return {preamble_,
            std::string_view(static_cast<const char*>(tensor_.data()), tensor_.size_bytes())};
  }

 private:
  Tensor tensor_;
  std::string preamble_;
};

bool survives_conversion(const Tensor& from, const Tensor& to, std::int64_t index) {
  const double before = real_at(from, index);
  const double after = real_at(to, index);
  if (is_real(from.type()) && is_real(to.type())) return std::isinf(before) == std::isinf(after);
  // Doubles miss the low bits of large integers, and the bits miss a change of sign.
  return before == after &&
         (is_real(from.type()) || integer_at(from, index) == integer_at(to, index));
}

}  // namespace

Tensor read_array(const std::filesystem::path& path) {
  return naming_file(path, [&] {
    const std::string contents = read_file(path);
    if (contents.starts_with(kNpyMagic)) return parse_npy(contents);
    if (is_npz(contents)) {
      const Tensors tensors = parse_npz(contents);
      if (tensors.size() != 1) invalid("expected one array, but this holds ", tensors.size());
      return tensors.begin()->second;
    }
    const auto tensor = parse_tensor(contents, path);
    if (!tensor) fail_expecting("a whole .npy, .npz or .pb array", contents);
    return tensor->tensor;
  });
}

std::string stored_array_name(const std::filesystem::path& path) {
  return naming_file(
      path, [&] { return parse_tensor(read_file(path), path).value_or(NamedTensor()).name; });
}

Tensors read_arrays(const std::filesystem::path& path,
                    const std::function<bool(const std::string&)>& is_wanted) {
  return naming_file(path, [&] {
    const std::string contents = read_file(path);
    if (!is_npz(contents)) fail_expecting("a .npz archive", contents);
    return parse_npz(contents, is_wanted);
  });
}

void write_npy(const std::filesystem::path& path, const Tensor& tensor) {
  const NpyFile file(tensor);
  replace_file(path, [&](std::ostream& out) {
    for (const std::string_view piece : file.pieces()) out << piece;
  });
}

void write_npz(const std::filesystem::path& path, const Tensors& tensors) {
  std::list<NpyFile> files;
  ZipPieces entries;
  for (const auto& [name, tensor] : tensors) {
    entries[name + ".npy"] = files.emplace_back(tensor).pieces();
  }
  replace_file(path, [&](std::ostream& out) { write_zip(entries, out); });
}

Tensor converted(const Tensor& tensor, ElementType type) {
  Tensor result = host_tensor(type, tensor.shape());
  if (type == tensor.type()) {
    copy_tensors({&tensor, 1}, {&result, 1});
    return result;
  }
  Cast::evaluate({{&tensor, 1}, {&result, 1}, {}});
  for (std::int64_t i = 0, count = tensor.size(); i < count; ++i) {
    if (survives_conversion(tensor, result, i)) continue;
    invalid("element ", i, " is ", real_at(tensor, i), ", which does not fit ", name_of(type));
  }
  return result;
}

}  // namespace fuseline
