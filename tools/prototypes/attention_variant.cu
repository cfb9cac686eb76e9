// One variant of the attention kernel. OVERRIDES, such as `o.rows = 2; o.half = 1`, names it.
#include "tools/prototypes/attention.cuh"
#include "tools/prototypes/attention_variant.cuh"

namespace fuseline::cuda::attention {

struct Options {
  int half = 0, width = 32, gate = 0, bias = 1, scales = 0;
  int consumers = 4, tiles = 4, rows = 1, slots = 4, polynomial = 4, values_first = 0;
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
  // Without this, the queries come already scaled, which saves an instruction for each score.
  static constexpr bool kScales = kOptions.scales;
  static constexpr int kConsumers = kOptions.consumers;
  static constexpr int kQueryTiles = kOptions.tiles;
  static constexpr int kRows = kOptions.rows;
  static constexpr int kSlots = kOptions.slots;
  static constexpr int kPolynomial = kOptions.polynomial;      // Sixteenths of the exponentials.
  static constexpr bool kValuesFirst = kOptions.values_first;  // Before the next scores.
};

using Sizes = Layout<Config>;

extern "C" {

__device__ Description description = {
    .is_bfloat16 = kIsSame<Config::Element, BFloat16>,
    .takes_scale = Config::kScales,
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
