// Loop nests whose indices are records, and whose loads and stores are their fields.
#pragma once

#include "backends/cuda/codegen/loop_nest.h"

namespace fuseline::cuda {

// If the nest has fields, chooses the tensors to stage, and widens the loads of fields.
void arrange_fields(LoopNest& nest);

// As many as have room in shared memory for what the nest stages.
int record_threads(const LoopNest& nest);

}  // namespace fuseline::cuda
