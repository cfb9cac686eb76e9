#include "serialization/arrays/npy.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "graph/host_tensor.h"
#include "graph/interpret.h"
#include "ops/movement.h"
#include "serialization/import/import_limits.h"

namespace fuseline {
namespace {

// "f4", "i8", "b1" and so on.
std::string npy_code(ElementType type) {
  if (type == ElementType::kBool) return "b1";
  const char* integer = is_signed_integer(type) ? "i" : "u";
  return absl::StrCat(is_real(type) ? "f" : integer, size_of(type));
}

ElementType type_of_npy_code(const std::string& code) {
  if (code.starts_with('O')) invalid("the array holds pickled Python objects, which are not read");
  for (int index = 0; index <= static_cast<int>(ElementType::kFloat64); ++index) {
    const auto type = static_cast<ElementType>(index);
    if (type != ElementType::kBFloat16 && npy_code(type) == code) return type;
  }
  unsupported("unsupported NumPy type '", code, "'");
}

// In the header, a Python dict: the text after `key` and `opening`, up to `closing`.
std::string npy_field(const std::string& header, const std::string& key, const std::string& opening,
                      const char* closing) {
  const std::string lead = absl::StrCat("'", key, "':", opening);
  const std::size_t start = header.find(lead);
  const std::size_t end = header.find_first_of(closing, start + lead.size());
  if (start == std::string::npos || end == std::string::npos) {
    invalid("the array's header has no plain '", key, "'");
  }
  return header.substr(start + lead.size(), end - start - lead.size());
}

bool has_fortran_order(const std::string& header) {
  const std::string value = npy_field(header, "fortran_order", "", ",}");
  if (value != "True" && value != "False") invalid("'", value, "' is not a possible fortran_order");
  return value == "True";
}

Extents npy_shape(const std::string& header) {
  Extents shape;
  for (const absl::string_view size :
       absl::StrSplit(npy_field(header, "shape", "(", ")"), ',', absl::SkipEmpty())) {
    if (!absl::SimpleAtoi(absl::StripSuffix(size, "L"), &shape.emplace_back())) {
      invalid("'", size, "' is not a size");
    }
  }
  if (shape.size() > kMostAxes) unsupported(shape.size(), " axes pass the limit of ", kMostAxes);
  return shape;
}

// Removes the header from `bytes`, and returns it without spaces and with one kind of quote.
std::string take_npy_header(std::string_view& bytes) {
  const auto take = [&](std::size_t count) {
    if (count > bytes.size()) invalid("the array's header is truncated");
    const std::string_view taken = bytes.substr(0, count);
    bytes.remove_prefix(count);
    return taken;
  };
  if (take(kNpyMagic.size()) != kNpyMagic) invalid("this is not a NumPy array");
  const int version = static_cast<unsigned char>(take(2)[0]);
  if (version < 1 || version > 3) unsupported("unsupported .npy version ", version);
  std::uint32_t length = 0;
  const std::string_view length_bytes = take(version == 1 ? 2 : 4);
  std::memcpy(&length, length_bytes.data(), length_bytes.size());
  std::string header(take(length));
  std::erase_if(header, absl::ascii_isspace);
  std::ranges::replace(header, '"', '\'');
  return header;
}

Tensor with_axes_reversed(const Tensor& tensor) {
  Transpose reversal = {identity_permutation(static_cast<int>(tensor.shape().size()))};
  std::ranges::reverse(reversal.permutation);
  return interpret(reversal, {&tensor, 1}, reversal.infer({type_of(tensor)}), {})[0];
}

}  // namespace

Tensor parse_npy(std::string_view bytes) {
  const std::string header = take_npy_header(bytes);
  const std::string description = npy_field(header, "descr", "'", "'");
  const bool has_order = description.find_first_of("<>|=") == 0;
  const ElementType type = type_of_npy_code(description.substr(has_order ? 1 : 0));
  const bool is_fortran = has_fortran_order(header);
  Extents shape = npy_shape(header);
  const std::int64_t size = (Dim(element_count(shape)) * size_of(type)).constant();
  if (size != std::ssize(bytes)) {
    const char* fault = size > std::ssize(bytes) ? "truncated" : "damaged, or followed by another";
    invalid("the array is ", fault, ": ", name_of(type), to_string(shape), " takes ", size,
            " bytes, and there are ", bytes.size());
  }

  if (is_fortran) std::ranges::reverse(shape);
  const Tensor tensor = host_tensor(type, shape);
  char* data = static_cast<char*>(tensor.data());
  bytes.copy(data, size);
  if (description.starts_with('>')) {
    const int step = size_of(type);
    for (char* item = data; item < data + size; item += step) std::reverse(item, item + step);
  }
  if (type == ElementType::kBool) std::replace_if(data, data + size, std::identity(), 1);
  return is_fortran ? with_axes_reversed(tensor) : tensor;
}

std::string npy_preamble(const Tensor& tensor) {
  constexpr std::int64_t kPrefixBytes = 10;
  constexpr std::int64_t kAlignment = 64;
  std::string header =
      absl::StrCat("{'descr': '", size_of(tensor.type()) == 1 ? "|" : "<", npy_code(tensor.type()),
                   "', 'fortran_order': False, 'shape': (");
  for (const std::int64_t size : tensor.shape()) absl::StrAppend(&header, size, ",");
  header += ")}";
  header.resize(round_up(kPrefixBytes + std::ssize(header) + 1, kAlignment) - kPrefixBytes, ' ');
  header.back() = '\n';

  std::string bytes(kNpyMagic);
  bytes += {1, 0, static_cast<char>(header.size() % 256), static_cast<char>(header.size() / 256)};
  return bytes + header;
}

}  // namespace fuseline
