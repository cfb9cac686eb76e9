// Which sizes of a traced module can stay open. A tracer cannot tell, so it leaves them all open.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "fuseline/model.h"

namespace fuseline::python {

using InputShapes = std::map<std::string, std::vector<std::int64_t>>;

// `model`, with those axes fixed as in `example` that keep one graph from serving all sizes: one
// that is broadcast or squeezed, or a width that the weights imply only through a sum or a
// quotient.
Model fix_needed_sizes(const Model& model, const InputShapes& example);

}  // namespace fuseline::python
