#pragma once

#include "fuseline/graph_builder.h"

namespace fuseline {

struct BatchNormOptions {
  float epsilon = 1e-5F;
  /// The weight of the old running value, as in ONNX. PyTorch's `momentum` is 1 minus this.
  float momentum = 0.9F;
  /// Whether the running variance takes the batch's times n / (n - 1), as in PyTorch. The output is
  /// normalised by the biased variance either way.
  bool unbiased_running_variance = false;
};

struct BatchNormInputs {
  GraphBuilder::Value x;  ///< [N, C, ...]. The rest are [C].
  GraphBuilder::Value scale;
  GraphBuilder::Value bias;
  GraphBuilder::Value running_mean;
  GraphBuilder::Value running_variance;
};

struct BatchNormOutputs {
  GraphBuilder::Value y;
  GraphBuilder::Value running_mean;
  GraphBuilder::Value running_variance;
};

/// Adds one training step of BatchNorm, in standard ONNX ops under either convention. The builder's
/// opset must be 15 or later.
BatchNormOutputs add_training_batch_norm(GraphBuilder& graph, const BatchNormInputs& inputs,
                                         const BatchNormOptions& options = {});

}  // namespace fuseline
