// The level of relief at which a kernel is compiled; see Kernel::reliefs in plan/plan.h.
#pragma once

#ifndef FUSELINE_RELIEF
#define FUSELINE_RELIEF 0
#endif

namespace fuseline::cuda {

constexpr int kRelief = FUSELINE_RELIEF;

}  // namespace fuseline::cuda
