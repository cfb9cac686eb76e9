// One variant of the transition kernel. OVERRIDES, such as `o.slots = 6; o.half = 1`, names it.
#include "tools/prototypes/transition.cuh"

namespace fuseline::cuda::transition {

struct Options {
  int half = 0, consumers = 3, slots = 8, stagger = 5, kept = 3;
};

constexpr Options kOptions = [] {
  Options o;
  OVERRIDES;
  return o;
}();

template <bool kHalf>
struct ElementOf {
  using Type = BFloat16;
};
template <>
struct ElementOf<true> {
  using Type = Half;
};

struct Config {
  using Element = ElementOf<kOptions.half != 0>::Type;
  static constexpr int kConsumers = kOptions.consumers;
  static constexpr int kSlots = kOptions.slots;
  static constexpr int kStagger = kOptions.stagger;
  // Slabs of z that stay in registers, of 4. With three consumers, keeping all costs a second wait
  // in each chunk.
  static constexpr int kKept = kOptions.kept;
};

constexpr int kThreads = (Config::kConsumers + 1) * kGroupThreads;

extern "C" {

__device__ Description description = {kIsSame<Config::Element, BFloat16>, kThreads,
                                      Ring<Config>::kSharedBytes};

__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Work work) {
  run<Config>(work);
}
}

}  // namespace fuseline::cuda::transition
