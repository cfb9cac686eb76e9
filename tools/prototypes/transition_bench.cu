// Checks variants of the transition kernel against float64 on sampled rows, and times them.
//
//   transition_bench N... VARIANT.cubin...
//
// The input has N * N rows.
#include <cmath>
#include <cstdio>

#include "tools/prototypes/harness.cuh"
#include "tools/prototypes/transition_layout.cuh"

namespace fuseline::cuda::transition {

using harness::Buffer;

constexpr int kHidden = 512;
constexpr int kSamples = 509;
constexpr float kEpsilon = 1e-5F;

// The module's weights and input, each a function of its index.
struct Model {
  harness::Type type;

  __device__ float draw(int stream, size_t index, float spread, float mean = 0) const {
    return type.round(harness::normal(stream, index) * spread + mean);
  }
  __device__ float x(size_t row, int c) const { return draw(1, row * kWidth + c, 0.5F, 0.25F); }
  __device__ float scale(int c) const { return draw(2, c, 0.2F, 1); }
  __device__ float shift(int c) const { return draw(3, c, 0.2F); }
  __device__ float a(int h, int c) const { return draw(4, h * kWidth + c, 0.12F); }
  __device__ float b(int h, int c) const { return draw(5, h * kWidth + c, 0.12F); }
  __device__ float out(int c, int h) const { return draw(6, h * kWidth + c, 0.05F); }

  // One row of the result, with `round` applied to what each op gives.
  template <class Round>
  __device__ void compute(size_t row, double* y, Round round) const {
    double mean = 0, variance = 0, z[kWidth];
    for (int c = 0; c < kWidth; ++c) mean += x(row, c) / double{kWidth};
    for (int c = 0; c < kWidth; ++c) variance += pow(x(row, c) - mean, 2) / kWidth;
    for (int c = 0; c < kWidth; ++c) {
      z[c] = round((x(row, c) - mean) * rsqrt(variance + kEpsilon) * scale(c) + shift(c));
      y[c] = 0;
    }
    for (int h = 0; h < kHidden; ++h) {
      double first = 0, second = 0;
      for (int c = 0; c < kWidth; ++c) {
        first += z[c] * a(h, c);
        second += z[c] * b(h, c);
      }
      const double hidden = round(round(round(first) / (1 + exp(-round(first)))) * round(second));
      for (int c = 0; c < kWidth; ++c) y[c] += hidden * out(c, h);
    }
    for (int c = 0; c < kWidth; ++c) y[c] = round(x(row, c) + round(y[c]));
  }
};

// Prints a line, and returns whether the variant is right.
bool run(const harness::Variant<Description>& variant, size_t rows) {
  const Model m = {{variant.description.is_bfloat16}};
  const Buffer<uint16_t> input(rows * kWidth), output(rows * kWidth), weights(3 * kHidden * kWidth);
  const Buffer<float> norm(2 * kWidth);
  harness::for_each(input.size(), [m, to = input.get()] __device__(size_t i) {
    to[i] = m.type.store(m.x(i / kWidth, i % kWidth));
  });
  harness::for_each(norm.size(), [m, to = norm.get()] __device__(size_t i) {
    to[i] = i < kWidth ? m.scale(i) : m.shift(i - kWidth);
  });
  harness::for_each(kHidden * kWidth, [m, to = weights.get()] __device__(size_t i) {
    const int h = i / kWidth, c = i % kWidth;
    uint16_t* chunk = to + h / kChunk * ChunkLayout::kBytes / 2;
    chunk[ChunkLayout::up(h % kChunk, c) / 2] = m.type.store(m.a(h, c) / 2);
    chunk[ChunkLayout::up(h % kChunk + kChunk, c) / 2] = m.type.store(m.b(h, c));
    chunk[ChunkLayout::down(c, h % kChunk) / 2] = m.type.store(m.out(c, h));
  });

  Work work = {.input = input.get(),
               .output = output.get(),
               .weights = reinterpret_cast<const char*>(weights.get()),
               .scale = norm.get(),
               .shift = norm.get() + kWidth,
               .epsilon = kEpsilon,
               .rows = unsigned(rows),
               .chunks = kHidden / kChunk};
  const auto call = [&] { variant.launch(work); };
  output.set_bytes(0xFF);
  call();
  const auto first = harness::survey(output);
  const float time = harness::median_time(11, call);
  const bool repeats = harness::survey(output) == first;

  // The squares of the update, of our error, and of the error with every op rounded.
  const Buffer<double> squares(3);
  squares.set_bytes(0);
  harness::for_each(kSamples, [m, rows, y = output.get(), to = squares.get()] __device__(size_t i) {
    const size_t row = i * (rows - 1) / (kSamples - 1);
    double exact[kWidth], unfused[kWidth];
    m.compute(row, exact, [](double value) { return value; });
    m.compute(row, unfused, [&](double value) { return double{m.type.round(value)}; });
    for (int c = 0; c < kWidth; ++c) {
      atomicAdd(to, pow(exact[c] - m.x(row, c), 2));
      atomicAdd(to + 1, pow(exact[c] - m.type.load(y[row * kWidth + c]), 2));
      atomicAdd(to + 2, pow(exact[c] - unfused[c], 2));
    }
  });
  const std::vector<double> sums = squares.download();
  const double ratio = std::sqrt(sums[1] / sums[2]);
  const bool is_right = repeats && first[1] == 0 && ratio <= 1.5;
  std::printf("  %-34s %8.1f us  error %.2e of the update = %.2f unfused%s\n", variant.name.c_str(),
              time, std::sqrt(sums[1] / sums[0]), ratio, is_right ? "" : "  WRONG");
  return is_right;
}

}  // namespace fuseline::cuda::transition

int main(int count, char** arguments) {
  using namespace fuseline::cuda::transition;
  return fuseline::harness::run_cases<Description>(
      count, arguments, [](const std::string& text, const auto& variants) {
        const size_t n = std::stoul(text);
        bool all_right = true;
        for (const auto& variant : variants) all_right &= run(variant, n * n);
        return all_right;
      });
}
