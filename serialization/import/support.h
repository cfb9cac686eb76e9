#pragma once

#include <string>

#include "serialization/onnx/onnx_format.h"

namespace fuseline {

// Adds the opsets, ops, attributes and types in the model that import cannot serve.
void find_unsupported(const OnnxModel& model, Refusals& refusals);

// The supported ops, with their attributes and limits, as a Markdown table.
std::string supported_ops_table();

}  // namespace fuseline
