#pragma once

#include <span>
#include <vector>

#include "records/codec.h"
#include "records/trace.h"

namespace fuseline::records::detail {

// The `live` terms as standard ONNX over [records, 1] columns, each in the narrowest type that
// holds it. `arguments` and `results` are the terms of the codec's leaves.
Model write_model(const Trace& trace, const std::vector<bool>& live, const Codec& codec,
                  std::span<const Term> arguments, std::span<const Term> results);

}  // namespace fuseline::records::detail
