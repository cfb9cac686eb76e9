// The ONNX ops that import supports. Each file in this folder has one family of them.
#pragma once

#include <limits>
#include <map>
#include <string>
#include <vector>

#include "serialization/import/conversion.h"

namespace fuseline {

constexpr int kAnyCount = std::numeric_limits<int>::max();

struct OpSupport {
  const char* op;
  Converter convert;
  int most_inputs = 1;
  // Separated by spaces. A node with any other attribute is refused.
  const char* attributes = "";
  // For the manual: what the standard allows and the converter refuses.
  const char* limits = "";
};

using OpFamily = std::vector<OpSupport>;

OpFamily activation_ops();
OpFamily arithmetic_ops();
OpFamily attention_ops();
OpFamily batch_norm_ops();
OpFamily control_flow_ops();
OpFamily determinant_ops();
OpFamily indexing_ops();
OpFamily loss_ops();
OpFamily normalization_ops();
OpFamily matmul_ops();
OpFamily quantization_ops();
OpFamily random_ops();
OpFamily recurrent_ops();
OpFamily reduction_ops();
OpFamily resize_ops();
OpFamily retired_ops();
OpFamily sampling_ops();
OpFamily selection_ops();
OpFamily sequence_ops();
OpFamily shape_ops();
OpFamily signal_ops();
OpFamily slicing_ops();
OpFamily window_ops();
OpFamily window_place_ops();

// By name, which for an op that is not standard starts with its domain and a dot.
const std::map<std::string, OpSupport>& supported_ops();
// Null if the node's op is not supported.
const OpSupport* find_support(const OnnxNode& node);

}  // namespace fuseline
