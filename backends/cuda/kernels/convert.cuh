// From one real type to another: a thread for each element.
//
// Left open: From, To.
#pragma once

namespace fuseline::cuda {

extern "C" __global__ void convert(const From* from, To* to, int64_t count) {
  const int64_t element = thread_in_grid();
  take_turn();
  if (element < count) to[element] = narrow<To>(static_cast<Compute<To>>(widen(from[element])));
}

}  // namespace fuseline::cuda
