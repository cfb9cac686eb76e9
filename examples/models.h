// Two models built in code, with random weights. They use only the installed headers.
#pragma once

#include <cstdint>

#include "fuseline/model.h"

namespace examples {

// The outgoing triangle multiplicative update of a protein structure model.
// x [batch, n, n, width] and mask [batch, n, n] give y [batch, n, n, width].
absl::StatusOr<fuseline::Model> triangle_block(std::int64_t width, std::int64_t hidden);

// Stacked LSTMs, and a linear layer on their last step.
// x [steps, batch, width] gives y [batch, classes].
absl::StatusOr<fuseline::Model> lstm_classifier(std::int64_t width, std::int64_t hidden, int layers,
                                                std::int64_t classes);

}  // namespace examples
