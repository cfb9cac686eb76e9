// Arrays in files: NumPy's .npy and .npz, and ONNX's serialized TensorProto (.pb).
//
// A file's kind is told from its contents. Tensors are on the host. Every error names the file, and
// a write that fails leaves an existing file as it was.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "fuseline/tensor.h"

namespace fuseline {

// A .npy or .pb file, or a .npz that holds one array.
Tensor read_array(const std::filesystem::path& path);
// The name that a .pb file gives its tensor. Empty for any other file.
std::string stored_array_name(const std::filesystem::path& path);
// The arrays of a .npz, by name. Those that `is_wanted` turns down may hold anything.
Tensors read_arrays(const std::filesystem::path& path,
                    const std::function<bool(const std::string& name)>& is_wanted = nullptr);

// NumPy has no bfloat16, so such a tensor is written as float32, which holds it exactly.
void write_npy(const std::filesystem::path& path, const Tensor& tensor);
void write_npz(const std::filesystem::path& path, const Tensors& tensors);

// A copy of `tensor` as `type`. Reals may round to a narrower real type; any other value that
// `type` cannot hold, and a finite one that would become infinite, is an error.
Tensor converted(const Tensor& tensor, ElementType type);

}  // namespace fuseline
