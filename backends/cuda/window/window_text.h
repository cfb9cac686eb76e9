// What the kernels of convolutions and pools leave open, as CUDA text.
#pragma once

#include <string>
#include <vector>

#include "backends/cuda/lowering.h"
#include "passes/windows/body.h"

namespace fuseline::cuda {

// Element, kRank and `window(axis)`, for the Conv or Pool `node`; see kernels/window.cuh.
std::string declare_windows(const Node& node, const std::vector<Window>& windows);

inline Extents spatial_part(const Extents& shape) { return {shape.begin() + 2, shape.end()}; }

// The epilogue of a window fusion, for threads that finish `width` neighbouring channels at once;
// see kernels/window/epilogue.cuh.
std::string declare_window_epilogue(const Graph& body, int width, Precision precision);
// The argument for its Tensors.
Locations window_tensors(const NodePlanner& planner);

}  // namespace fuseline::cuda
