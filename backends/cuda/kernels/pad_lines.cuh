// Copies lines of 16-bit elements to where the copy engine can read them: a block for each line.
#pragma once

namespace fuseline::cuda {

extern "C" __global__ void pad_lines(const uint16_t* from, uint16_t* to,
                                     const __grid_constant__ PairedAxes<kAxisCapacity> starts,
                                     int64_t lines, int length) {
  take_turn();
  for (int64_t line = blockIdx.x; line < lines; line += gridDim.x) {
    const OffsetPair start = starts.at(line);
#pragma unroll 4
    for (int i = threadIdx.x; i < length; i += blockDim.x) {
      to[start.second + i] = from[start.first + i];
    }
  }
}

}  // namespace fuseline::cuda
