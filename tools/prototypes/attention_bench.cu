// Checks variants of the attention kernel against float64 on sampled rows, and times them.
//
//   attention_bench CASE... VARIANT.cubin...
//
// A case is a list such as `n=1001,ending=1,spread=8`, of the members of `Case`.
#include <cmath>
#include <cstdio>
#include <map>
#include <numeric>
#include <optional>
#include <sstream>
#include <tuple>
#include <utility>

#include "tools/prototypes/attention_variant.cuh"
#include "tools/prototypes/harness.cuh"

namespace fuseline::cuda::attention {

using harness::Buffer;

enum Masking { kOpen, kPadded, kLeftPaddedInfinite, kScattered, kHalfPadded, kInBias };

struct Case {
  int n = 1024, rows = 0, heads = 4, batches = 1;  // No `rows` means `n` of them.
  int ending = 0;                                  // Rows and positions change places in memory.
  int mask = kPadded;  // By default the last 7 keys, and the last 7 rows, have -1e9.
  int spread = 1;      // The standard deviation of the products, and that of the bias.
  int rise = 0;        // What the bias gains from the first key to the last.
  int shift = 0;       // What it has throughout.
  int nan = 0;         // Some elements of the bias are NaN.
  int together = 4;    // See Work::heads_together.
  int calls = 11;
};

Case parse_case(const std::string& text) {
  Case c;
  const std::map<std::string, int*> members = {
      {"n", &c.n},           {"rows", &c.rows}, {"heads", &c.heads},       {"batches", &c.batches},
      {"ending", &c.ending}, {"mask", &c.mask}, {"spread", &c.spread},     {"rise", &c.rise},
      {"shift", &c.shift},   {"nan", &c.nan},   {"together", &c.together}, {"calls", &c.calls}};
  std::istringstream in(text);
  for (std::string name, value; getline(in, name, '=') && getline(in, value, ',');) {
    if (!members.contains(name)) throw std::runtime_error("a case has no member " + name);
    *members.at(name) = std::stoi(value);
  }
  if (c.rows == 0) c.rows = c.n;
  c.together = std::gcd(c.together, c.heads);
  return c;
}

constexpr int kSampledRows = 4;

// A case's tensors, as a variant wants them.
struct Problem : Case {
  Description of;
  harness::Type type;
  float scale;
  uint16_t *query, *key, *value, *gate, *bias, *output;
  float* added;

  __host__ __device__ size_t channels() const { return heads * of.width; }
  __host__ __device__ size_t elements() const { return channels() * n * rows * batches; }
  __host__ __device__ size_t pitch() const { return (n + 7) / 8 * 8; }
  __host__ __device__ size_t samples() const { return size_t{kSampledRows} * heads * n; }

  __host__ __device__ size_t pair_at(int batch, int row, int position) const {
    return size_t(batch) * rows * n + (ending ? position * rows + row : row * n + position);
  }
  __device__ size_t at(int batch, int row, int position, int head) const {
    return pair_at(batch, row, position) * channels() + head * of.width;
  }
  __device__ size_t bias_at(int batch, int head, int q, int k) const {
    const bool along_keys = of.bias != Bias::kAlongQueries;
    return ((size_t(batch) * heads + head) * n + (along_keys ? q : k)) * pitch() +
           (along_keys ? k : q);
  }

  struct Sample {
    int batch, row, position, head;
  };
  __device__ Sample sample(size_t index) const {
    const int which = index / n / heads;
    const int sampled[kSampledRows] = {0, rows / 3, max(rows - 8, 0), rows - 1};
    return {which % batches, sampled[which], int(index % n), int(index / n % heads)};
  }

  __device__ float mask_value(int batch, int row, int k) const {
    const int kept = mask == kHalfPadded ? n / 2 : n - 7;
    switch (mask) {
      case kPadded:
      case kHalfPadded:
        return k >= kept || (rows == n && row >= kept) ? -1e9F : 0;
      case kLeftPaddedInfinite:
        return k < n / 2 || (rows > 1 && row == rows - 1) ? -INFINITY : 0;
      case kScattered:
        return harness::normal(7, pair_at(batch, row, k)) > 1 ? -1e9F : 0;
      default:
        return 0;
    }
  }
};

void fill(const Problem& p) {
  const float factor = p.spread / std::sqrt(float(p.of.width)) / p.scale;
  harness::for_each(p.elements(), [=] __device__(size_t i) {
    p.query[i] = p.type.store(harness::normal(1, i) * factor);
    p.key[i] = p.type.store(harness::normal(2, i));
    p.value[i] = p.type.store(harness::normal(3, i));
    p.gate[i] = p.type.store(harness::normal(4, i));
  });
  harness::for_each(size_t(p.batches) * p.heads * p.n * p.n, [=] __device__(size_t i) {
    const int k = i % p.n, q = i / p.n % p.n, plane = i / p.n / p.n;
    float bias = harness::normal(5, i) * p.spread + p.shift + float(p.rise) * k / p.n;
    if (p.mask == kInBias && (k >= p.n / 2 || k % 5 == 0)) bias = -INFINITY;
    if (p.mask == kInBias && q % 37 == 0 && p.type.is_bfloat16) bias = -1e30F;
    if (p.nan && q % 3 == 0 && k == q / 3) bias = NAN;
    p.bias[p.bias_at(plane / p.heads, plane % p.heads, q, k)] = p.type.store(bias);
  });
  harness::for_each(size_t(p.batches) * p.rows * p.n, [=] __device__(size_t i) {
    const int k = i % p.n, row = i / p.n % p.rows, batch = i / p.n / p.rows;
    p.added[p.pair_at(batch, row, k)] = p.mask_value(batch, row, k);
  });
}

// An output in float64, and as two other ways of computing in the 16-bit type would give it.
struct Expected {
  double exact;
  float unfused;   // Every op rounds its result.
  float streamed;  // Only the weights and the output are rounded.
};

__device__ void expect(const Problem& p, size_t index, Expected* out) {
  const auto [batch, row, position, head] = p.sample(index);
  const harness::Type t = p.type;
  const auto scores = [&](int k) {
    double product = 0;
    for (int c = 0; c < p.of.width; ++c) {
      product += double(t.load(p.query[p.at(batch, row, position, head) + c])) *
                 t.load(p.key[p.at(batch, row, k, head) + c]);
    }
    product *= p.scale;
    const float bias =
        p.of.bias == Bias::kNone ? 0 : t.load(p.bias[p.bias_at(batch, head, position, k)]);
    const float added = p.added[p.pair_at(batch, row, k)];
    // A mask swallows the score as it does in float32.
    const double exact = added == 0 ? product + bias : float(product + bias) + added;
    const float rounded = added == 0 ? t.round(t.round(product) + bias) : exact;
    return double2{exact, rounded};
  };
  double2 peak = {-INFINITY, -INFINITY};
  for (int k = 0; k < p.n; ++k) {
    const double2 s = scores(k);
    peak = {fmax(peak.x, s.x), fmax(peak.y, s.y)};
  }
  double2 total = {};
  for (int k = 0; k < p.n; ++k) {
    const double2 s = scores(k);
    total = {total.x + exp(s.x - peak.x), total.y + exp(s.y - peak.y)};
  }
  Expected sums[128] = {};
  for (int k = 0; k < p.n; ++k) {
    const double2 s = scores(k);
    const double weight = exp(s.x - peak.x);
    const float unfused = t.round(exp(s.y - peak.y) / total.y);
    const float streamed = t.round(weight) / total.x;
    for (int c = 0; c < p.of.width; ++c) {
      const float value = t.load(p.value[p.at(batch, row, k, head) + c]);
      sums[c].exact += weight * value;
      sums[c].unfused += unfused * value;
      sums[c].streamed += streamed * value;
    }
  }
  for (int c = 0; c < p.of.width; ++c) {
    double gate = t.load(p.gate[p.at(batch, row, position, head) + c]);
    if (p.of.gate != Gate::kFactor) gate = p.of.gate == Gate::kNone ? 1 : 1 / (1 + exp(-gate));
    out[c] = {sums[c].exact / total.x * gate, t.round(t.round(sums[c].unfused) * t.round(gate)),
              t.round(t.round(sums[c].streamed) * t.round(gate))};
  }
}

Work describe_work(const Problem& p) {
  const auto map = [&](uint16_t* data, int positions, int rows) {
    const auto stride = [&](int batch, int row, int position) {
      return p.pair_at(batch, row, position) * p.channels();
    };
    return harness::tensor_map<5>(
        data, {size_t(p.of.width), size_t(p.n), size_t(p.heads), size_t(p.rows), size_t(p.batches)},
        {stride(0, 0, 1), size_t(p.of.width), stride(0, 1, 0), stride(1, 0, 0)},
        {unsigned(p.of.line_bytes / 2), unsigned(positions), 1, unsigned(rows), 1});
  };
  const size_t plane = p.pitch() * p.n;
  return {
      .query = map(p.query, p.of.item_queries, p.of.item_rows),
      .gate = map(p.gate, p.of.item_queries, p.of.item_rows),
      .key = map(p.key, kTile, p.of.item_rows),
      .value = map(p.value, kTile, p.of.item_rows),
      .output = map(p.output, kWarpQueries, 1),
      .bias = harness::tensor_map<5>(
          p.bias, {size_t(p.n), size_t(p.n), size_t(p.heads), 1, size_t(p.batches)},
          {p.pitch(), plane, plane, plane * p.heads}, {kTile, kTile, 1, 1, 1}),
      .batches = p.batches,
      .rows = p.rows,
      .heads = p.heads,
      .queries = p.n,
      .keys = p.n,
      .heads_together = p.together,
      .scale = p.scale,
  };
}

// A case's data and expected values, for all variants that want the same.
class Bench {
 public:
  Bench(const Case& c, const Description& of)
      : p_{c, of, {of.is_bfloat16}, of.takes_scale ? 1 / std::sqrt(float(of.width)) : 1},
        inputs_(4 * p_.elements()),
        bias_(p_.pitch() * c.n * c.heads * c.batches),
        output_(p_.elements()),
        added_(size_t(c.n) * c.rows * c.batches) {
    uint16_t* next = inputs_.get();
    for (uint16_t** input : {&p_.query, &p_.key, &p_.value, &p_.gate}) {
      *input = std::exchange(next, next + p_.elements());
    }
    p_.bias = bias_.get();
    p_.output = output_.get();
    p_.added = added_.get();
    bias_.set_bytes(0xFF);
    fill(p_);
    find_expected();
  }

  bool serves(const Description& of) const {
    const auto key = [](const Description& d) {
      return std::tuple(d.is_bfloat16, d.takes_scale, d.gate, d.bias, d.width);
    };
    return key(of) == key(p_.of);
  }

  // Prints a line, and returns whether the variant is right.
  bool run(const harness::Variant<Description>& variant) {
    p_.of = variant.description;
    Work work = describe_work(p_);
    StridedMask mask = {p_.added, int(p_.pair_at(1, 0, 0)), int(p_.pair_at(0, 1, 0)),
                        int(p_.pair_at(0, 0, 1))};
    const auto call = [&] { variant.launch(work, mask); };
    output_.set_bytes(0xFF);
    call();
    const auto first = harness::survey(output_);
    const float time = harness::median_time(p_.calls, call);
    const bool repeats = harness::survey(output_) == first;

    const std::vector<float> found = sample_output();
    double norm = 0, ours = 0, unfused = 0, streamed = 0;
    size_t misplaced_nans = 0;
    for (size_t i = 0; i < found.size(); ++i) {
      const Expected& e = expected_[i];
      misplaced_nans += std::isnan(e.exact) != std::isnan(found[i]);
      if (std::isnan(e.exact) || std::isnan(found[i])) continue;
      norm = norm + e.exact * e.exact;
      ours += std::pow(found[i] - e.exact, 2);
      unfused += std::pow(e.unfused - e.exact, 2);
      streamed += std::pow(e.streamed - e.exact, 2);
    }
    const bool is_right = repeats && first[1] == 0 && misplaced_nans == 0 &&
                          ours <= 1.5 * 1.5 * std::min(unfused, streamed);
    std::printf("  %-34s %8.1f us  error %.2e = %.2f unfused, %.2f streamed", variant.name.c_str(),
                time, std::sqrt(ours / norm), std::sqrt(ours / unfused),
                std::sqrt(ours / streamed));
    if (!is_right) {
      std::printf("  WRONG: %zu unwritten, %zu NaN%s", size_t(first[1]), misplaced_nans,
                  repeats ? "" : ", varies");
    }
    std::puts("");
    return is_right;
  }

  // These two are public because they hold device lambdas.
  void find_expected() {
    const Buffer<Expected> expected(p_.samples() * p_.of.width);
    harness::for_each(p_.samples(), [p = p_, out = expected.get()] __device__(size_t i) {
      expect(p, i, out + i * p.of.width);
    });
    expected_ = expected.download();
  }

  std::vector<float> sample_output() const {
    const Buffer<float> found(expected_.size());
    harness::for_each(found.size(), [p = p_, out = found.get()] __device__(size_t i) {
      const auto [batch, row, position, head] = p.sample(i / p.of.width);
      out[i] = p.type.load(p.output[p.at(batch, row, position, head) + i % p.of.width]);
    });
    return found.download();
  }

 private:
  Problem p_;
  Buffer<uint16_t> inputs_, bias_, output_;
  Buffer<float> added_;
  std::vector<Expected> expected_;
};

bool run_case(const std::string& text, const std::vector<harness::Variant<Description>>& variants) {
  bool all_right = true;
  std::optional<Bench> bench;
  for (const auto& variant : variants) {
    if (!bench || !bench->serves(variant.description)) {
      bench.emplace(parse_case(text), variant.description);
    }
    all_right &= bench->run(variant);
  }
  return all_right;
}

}  // namespace fuseline::cuda::attention

int main(int count, char** arguments) {
  using namespace fuseline::cuda::attention;
  return fuseline::harness::run_cases<Description>(count, arguments, run_case);
}
