// What a compiled variant of the attention kernel and the harness know of each other.
#pragma once

#include "tools/prototypes/attention_layout.cuh"

namespace fuseline::cuda::attention {

struct Description {
  bool is_bfloat16, takes_scale;
  Gate gate;
  Bias bias;
  int width, line_bytes, item_queries, item_rows, threads, shared_bytes;
};

// An additive mask in memory.
struct StridedMask {
  const float* data;
  int batch_stride, row_stride, key_stride;

  __device__ float operator()(int batch, int row, int key) const {
    return __ldg(data + (batch * batch_stride + row * row_stride + key * key_stride));
  }
};

}  // namespace fuseline::cuda::attention
