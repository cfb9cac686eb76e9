// The inside of a Model.
#pragma once

#include <vector>

#include "fuseline/model.h"
#include "serialization/import.h"
#include "serialization/onnx_format.h"

namespace fuseline {

class Model::Source {
 public:
  OnnxModel onnx;  // Supported throughout, with its nodes in order.
  std::vector<DeclaredInput> inputs;
};

struct ModelAccess {
  // Checks the model. Throws with all that is unsupported in it, beginning with `refusals`.
  static Model create(OnnxModel onnx, Refusals refusals = {});
  static const Model::Source& source(const Model& model) { return *model.source_; }
};

}  // namespace fuseline
