#include "graph/type.h"

#include <algorithm>

#include "absl/strings/str_join.h"

namespace fuseline {
namespace {

template <class List>
List suffix_products(const List& sizes) {
  List strides(sizes.size(), 1);
  for (int axis = static_cast<int>(sizes.size()) - 2; axis >= 0; --axis) {
    strides[axis] = strides[axis + 1] * sizes[axis + 1];
  }
  return strides;
}

}  // namespace

Dim element_count(std::span<const Dim> shape) {
  Dim count = 1;
  for (const Dim& size : shape) count = count * size;
  return count;
}

std::int64_t element_count(std::span<const std::int64_t> extents) {
  // An empty tensor has strides too, so its other extents may not overflow either.
  std::int64_t count = 1;
  bool is_empty = false;
  for (const std::int64_t extent : extents) {
    if (extent == 0) {
      is_empty = true;
    } else if (extent < 0 || __builtin_mul_overflow(count, extent, &count)) {
      invalid("[", absl::StrJoin(extents, ","), "] is not a possible shape");
    }
  }
  return is_empty ? 0 : count;
}

Shape shape_of(const Extents& extents) { return {extents.begin(), extents.end()}; }

Extents evaluate(const Shape& shape, const Sizes& sizes) {
  Extents extents;
  extents.reserve(shape.size());
  for (const Dim& size : shape) extents.push_back(size.evaluate(sizes));
  return extents;
}

bool is_static(const Shape& shape) { return std::ranges::all_of(shape, &Dim::is_constant); }

Shape dense_strides(const Shape& shape) { return suffix_products(shape); }
Extents dense_strides(const Extents& extents) { return suffix_products(extents); }

std::string to_string(const Shape& shape) {
  const auto append = [](std::string* text, const Dim& size) { *text += size.to_string(); };
  return absl::StrCat("[", absl::StrJoin(shape, ",", append), "]");
}

std::string to_string(const Extents& extents) { return to_string(shape_of(extents)); }

std::string Type::to_string() const { return name_of(element) + fuseline::to_string(shape); }

}  // namespace fuseline
