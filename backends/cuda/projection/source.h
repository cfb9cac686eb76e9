// The generated part of a projection kernel: its parameters, and the elementwise work of a tile.
#pragma once

#include "backends/cuda/plan/plan.h"
#include "backends/cuda/projection/config.h"
#include "fuseline/options.h"

namespace fuseline::cuda {

// The kernel's parameters are the packed weights, the packed channel weights, a ticket counter,
// the number of tiles, the Cuts, the RowSpace, and then one for each of `parameters`:
//   - a float for a constant factor, once for each use. Scales follow from the weights, and blocks
//     that differ only in those should share a kernel;
//   - an int64 for a SizeValue;
//   - a tensor map for a result of FromPlanes or ToPlanes, where the kernel has the copy engine;
//   - a pointer for any other input, weight or output of the body.
struct ProjectionSource {
  Kernel kernel;
  std::vector<const Value*> parameters;
};

ProjectionSource write_projection(const ProjectionDataflow& flow, const ProjectionConfig& config,
                                  Precision precision);

}  // namespace fuseline::cuda
