// An array library, reached through DLPack's C exchange API, as PyTorch offers it. No Python code
// runs for a view, and no capsule is made.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <optional>

#include "fuseline/stream.h"
#include "graph/type.h"

namespace fuseline::python {

class ArrayApi {
 public:
  explicit ArrayApi(const nanobind::type_object& array_type);

  // Valid while `array`, which must have the library's type, lives unchanged. Unset if the library
  // cannot export it.
  [[nodiscard]] std::optional<nanobind::dlpack::dltensor> view_of(nanobind::handle array) const;

  // The library's current stream on a GPU, and the thread's own for the host.
  [[nodiscard]] Stream current_stream(nanobind::dlpack::device place) const;

 private:
  struct Functions;
  const Functions* functions_;
};

inline void* data_of(const nanobind::dlpack::dltensor& view) {
  return static_cast<std::byte*>(view.data) + view.byte_offset;
}

nanobind::tuple tuple_of(const Extents& values);

// Row-major strides as array libraries give them: an empty axis counts as one element.
Extents library_strides(const Extents& shape);

}  // namespace fuseline::python
