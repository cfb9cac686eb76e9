// The short way for a call whose inputs are dense arrays of one library with an ArrayApi.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "python/native/array_api.h"
#include "runtime/engine.h"

namespace fuseline::python {

class Exchange {
 public:
  // The two functions take (shape, strides, dtype), and `dtypes` is keyed by Fuseline's names. The
  // API has an allocator too, but PyTorch treats its results as foreign memory, and silently
  // ignores `record_stream` on them.
  Exchange(nanobind::type_object array_type, nanobind::callable empty_on_host,
           nanobind::callable empty_on_gpu, nanobind::dict dtypes);

  // Runs on the library's current stream. Unset, with nothing done, if the inputs need the long
  // way.
  [[nodiscard]] std::optional<nanobind::dict> run(Engine& engine,
                                                  const nanobind::dict& inputs) const;

 private:
  struct View;

  [[nodiscard]] std::optional<View> view_of(nanobind::handle array) const;
  [[nodiscard]] nanobind::object allocate(ElementType type, const Extents& shape,
                                          Device device) const;

  nanobind::type_object array_type_;
  nanobind::callable empty_on_host_;
  nanobind::callable empty_on_gpu_;
  nanobind::dict dtypes_;
  nanobind::callable is_negated_;
  ArrayApi api_;
};

}  // namespace fuseline::python
