// One variant of the attention kernel. OVERRIDES, such as `kRows = 2, kConsumers = 3`, names it.
#include "tools/prototypes/attention.cuh"
#include "tools/prototypes/attention_variant.cuh"

namespace fuseline::cuda::attention {

struct Options {
  int half = 0, width = 32, gate = 0, bias = 1, scales = 0;
  int consumers = 2, tiles = 2, rows = 4, slots = 3, keys = 64, ahead = 2, polynomial = 4;
  int holds_queries = 1, holds_bias = 0, early = 0, values_first = 0;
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
  static constexpr int kWidth = kOptions.width;
  static constexpr Gate kGate = Gate{kOptions.gate};
  static constexpr Bias kBias = Bias{kOptions.bias};
  static constexpr bool kScalesBias = kOptions.scales;
  static constexpr int kConsumers = kOptions.consumers;
  static constexpr int kQueryTiles = kOptions.tiles;
  static constexpr int kRows = kOptions.rows;
  static constexpr int kSlots = kOptions.slots;
  static constexpr int kStepKeys = kOptions.keys;
  static constexpr int kAhead = kOptions.ahead;
  static constexpr int kPolynomial = kOptions.polynomial;
  static constexpr bool kHoldsQueries = kOptions.holds_queries;
  static constexpr bool kHoldsBias = kOptions.holds_bias;
  static constexpr bool kLoadsEarly = kOptions.early;
  static constexpr bool kValuesFirst = kOptions.values_first;
};

using Sizes = Layout<Config>;

extern "C" {

__device__ Description description = {
    .is_bfloat16 = kIsSame<Config::Element, BFloat16>,
    .takes_scale = Config::kScalesBias || Config::kBias == Bias::kNone,
    .gate = Config::kGate,
    .bias = Config::kBias,
    .width = Config::kWidth,
    .line_bytes = Sizes::kLineBytes,
    .item_queries = Sizes::kItemQueries,
    .item_rows = Config::kRows,
    .threads = Sizes::kThreads,
    .shared_bytes = Sizes::kSharedBytes,
};

__global__ void __launch_bounds__(Sizes::kThreads, 1)
    kernel(const __grid_constant__ Work work, StridedMask mask) {
  run<Config>(work, mask);
}
}

}  // namespace fuseline::cuda::attention
