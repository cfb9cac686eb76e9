// Kernels to machine code, with NVRTC. Needs no GPU.
#pragma once

#include <string>

#include "backends/cuda/plan/plan.h"
#include "backends/target.h"

namespace fuseline::cuda {

struct CompiledKernel {
  std::string cubin;  // Or PTX, which the driver loads in the same way.
  std::string log;    // Warnings, and ptxas's report of registers and spills.

  // The bytes that ptxas reports as spilled to local memory.
  [[nodiscard]] int spilled_bytes() const;
};

// Compiles as C++20 for the target's architecture: sm_90a for compute capability 90, and PTX for
// one that NVRTC does not know. Throws with the compiler's log if it fails.
//
// Only ptxas knows whether a kernel spills. One that does is compiled at each of its `reliefs` in
// turn, until it does not. From the second on, ptxas is also asked to spare registers.
CompiledKernel compile(const Kernel& kernel, const Target& target);

// Everything but the kernel that decides what `compile` gives: compiler, flags and headers.
std::string compiler_identity(const Target& target);

}  // namespace fuseline::cuda
