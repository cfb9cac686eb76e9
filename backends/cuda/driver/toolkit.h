// The libraries of the CUDA toolkit, of whichever major version works in this process.
#pragma once

#include <optional>

#include "backends/cuda/driver/shared_library.h"

namespace fuseline::cuda {

// 12080 for a driver of CUDA 12.8. Empty if there is none.
std::optional<int> driver_version();

// Throws kUnavailable if there is a driver, and it is too old for any usable toolkit.
void require_recent_driver();

// Each gives the version that the process has loaded already, as PyTorch will have, or else the
// newest that the driver runs. They throw kUnavailable with the cause and the cure.
const SharedLibrary& nvrtc_library();
const SharedLibrary& cublas_library();

}  // namespace fuseline::cuda
