#pragma once

#include "serialization/onnx/onnx_format.h"

namespace fuseline {

// Adds the opsets, ops, attributes and types in the model that import cannot serve.
void find_unsupported(const OnnxModel& model, Refusals& refusals);

}  // namespace fuseline
