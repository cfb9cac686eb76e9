// Builds a triangle block, and runs it fused and unfused on the best device.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <random>
#include <vector>

#include "fuseline/session.h"
#include "models.h"

namespace {

constexpr std::int64_t kN = 48;
constexpr std::int64_t kWidth = 128;

absl::StatusOr<fuseline::Tensor> run_block(const fuseline::Tensors& inputs, bool fusion) {
  const absl::StatusOr<fuseline::Model> model = examples::triangle_block(kWidth, kWidth);
  if (!model.ok()) return model.status();
  const auto session = fuseline::Session::create(*model, {.fusion = fusion});
  if (!session.ok()) return session.status();
  const absl::StatusOr<fuseline::Tensors> outputs = session->run(inputs);
  if (!outputs.ok()) return outputs.status();
  return outputs->at("y");
}

// The root mean square of the difference, over that of `expected`.
double relative_error(std::span<const float> actual, std::span<const float> expected) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

}  // namespace

int main() {
  std::vector<float> x(kN * kN * kWidth);
  std::ranges::generate(
      x, [generator = std::mt19937(), normal = std::normal_distribution<float>()]() mutable {
        return normal(generator);
      });
  std::vector<float> mask(kN * kN, 1);
  const fuseline::Tensors inputs = {{"x", fuseline::Tensor::borrow(x.data(), {1, kN, kN, kWidth})},
                                    {"mask", fuseline::Tensor::borrow(mask.data(), {1, kN, kN})}};

  const absl::StatusOr<fuseline::Tensor> fused = run_block(inputs, true);
  const absl::StatusOr<fuseline::Tensor> unfused = run_block(inputs, false);
  if (!fused.ok() || !unfused.ok()) {
    std::cerr << (fused.ok() ? unfused : fused).status() << "\n";
    return 1;
  }
  const double error = relative_error(fused->values<float>(), unfused->values<float>());
  std::cout << "fused against unfused: relative error " << error << "\n";
  return error < 1e-2 ? 0 : 1;
}
