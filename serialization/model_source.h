// The inside of a Model.
#pragma once

#include <vector>

#include "fuseline/model.h"
#include "serialization/import/import.h"
#include "serialization/onnx/onnx_format.h"

namespace fuseline {

class Model::Source {
 public:
  OnnxModel onnx;  // Supported throughout, with its nodes in order.
  std::vector<DeclaredInput> inputs;
  std::vector<DeclaredInput> optional_inputs;
};

// The symbol of an axis that shares it with no other.
inline Dim unnamed_size(const std::string& input, std::size_t axis) {
  return Dim::symbol(absl::StrCat(input, ".", axis));
}

struct ModelAccess {
  // Checks the model. Throws with all that is unsupported in it, beginning with `refusals`.
  static Model create(OnnxModel onnx, Refusals refusals = {});
  static const Model::Source& source(const Model& model) { return *model.source_; }
};

}  // namespace fuseline
