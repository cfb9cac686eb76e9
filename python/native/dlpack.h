#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <optional>

#include "fuseline/tensor.h"

namespace fuseline::python {

// cudaStreamPerThread. Calls with host arrays take it, so that those of several threads overlap.
constexpr std::uintptr_t kThreadStream = 2;

// Unset for what a Tensor cannot have.
std::optional<ElementType> element_type_from(nanobind::dlpack::dtype dtype);
std::optional<Device> device_from(int device_type);

// Wraps a dense array or a DLPack capsule, and keeps it alive. Throws TypeError if it is on another
// kind of device or has another element type than a Tensor can. NumPy cannot export bfloat16, so
// `as_bfloat16` takes 16-bit elements for it.
Tensor borrow_array(nanobind::handle array, bool as_bfloat16);

}  // namespace fuseline::python
