// Tensors in host memory, read and written an element at a time whatever their type. This is for
// reference evaluation and for work on weights, not for hot loops.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "graph/type.h"

namespace fuseline {

// Uninitialised and aligned to a cache line. Throws if the memory cannot be had.
Tensor host_tensor(ElementType type, Extents shape);

// The same data under another shape with as many elements.
Tensor reshaped(const Tensor& tensor, Extents shape);

double real_at(const Tensor& tensor, std::int64_t index);
// A uint64 keeps its bits. A real is truncated toward zero, saturating, and NaN gives 0.
std::int64_t integer_at(const Tensor& tensor, std::int64_t index);

// Rounds to a real type, truncates and saturates to an integer type, and tests for zero for bool.
void set_real(const Tensor& tensor, std::int64_t index, double value);
// Wraps to a narrower integer type.
void set_integer(const Tensor& tensor, std::int64_t index, std::int64_t value);

// Copies one element between tensors of the same type.
void copy_element(const Tensor& from, std::int64_t from_index, const Tensor& to,
                  std::int64_t to_index);

std::vector<double> reals_of(const Tensor& tensor);
std::vector<std::int64_t> integers_of(const Tensor& tensor);
Tensor tensor_of_reals(ElementType type, Extents shape, std::span<const double> values);
Tensor tensor_of_integers(ElementType type, Extents shape, std::span<const std::int64_t> values);

// The offset, under `strides`, of every element of `extents` in row-major order.
std::vector<std::int64_t> strided_offsets(const Extents& extents, const Extents& strides,
                                          std::int64_t start = 0);

// Dense strides, but 0 along each axis of size 1: they read `extents` broadcast to a larger shape.
Extents broadcast_strides(const Extents& extents);

}  // namespace fuseline
