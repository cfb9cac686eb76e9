// RandomKeys::next for a call in a caller's graph, by one thread; see execution/key_upload.cc.
#pragma once

namespace fuseline::cuda {

struct alignas(16) RandomKey {
  unsigned long long seed;
  unsigned long long call;
};

extern "C" __global__ void next_key(RandomKey* series, RandomKey* key, unsigned long long step) {
  const RandomKey next = *series;
  *key = next;
  series->call = next.call + step;
}

}  // namespace fuseline::cuda
