// A PackJob as CUDA text, for kernels/pack_weights.cuh.
#pragma once

#include <string>

#include "backends/cuda/weights/arrangement.h"

namespace fuseline::cuda {

// The job's pointers are its table of offsets, the start of each arrangement, and then `sources`.
struct JobSource {
  // The members of a struct. Jobs that differ only in their pointers have the same text.
  std::string members;
  Offsets offsets;
  std::vector<const Value*> sources;  // Inputs and constants.
};

JobSource write_pack_job(const PackJob& job);

}  // namespace fuseline::cuda
