// Feeds an LSTM one frame a call. Its state stays on the session's device, and each call updates it
// in place. The last output is checked against one call on the whole sequence.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <random>
#include <vector>

#include "fuseline/graph_builder.h"
#include "fuseline/session.h"

namespace {

using fuseline::Device;
using fuseline::Tensor;

constexpr std::int64_t kFrames = 200;
constexpr std::int64_t kFeatures = 40;
constexpr std::int64_t kHidden = 128;

std::vector<float> noise(std::int64_t count, float deviation) {
  static std::mt19937 generator;
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return normal(generator); });
  return values;
}

// x [frames,1,features], h and c [1,1,hidden] give next_h and next_c.
absl::StatusOr<fuseline::Model> build_lstm() {
  constexpr auto kFloat = fuseline::ElementType::kFloat32;
  fuseline::GraphBuilder graph;
  const auto weights = [&](std::int64_t columns) {
    std::vector<float> values = noise(4 * kHidden * columns, 0.1F);
    return graph.constant(Tensor::borrow(values.data(), {1, 4 * kHidden, columns}));
  };
  const auto x = graph.input("x", kFloat, {"frames", 1, kFeatures});
  const auto h = graph.input("h", kFloat, {1, 1, kHidden});
  const auto c = graph.input("c", kFloat, {1, 1, kHidden});
  const auto outputs =
      graph.node_with_outputs(3, "LSTM", {x, weights(kFeatures), weights(kHidden), {}, {}, h, c});
  graph.output("next_h", outputs[1]);
  graph.output("next_c", outputs[2]);
  return graph.build();
}

// Returns the hidden state after `signal`, which it feeds `frames` frames a call.
absl::StatusOr<Tensor> stream(const fuseline::Session& session, std::vector<float>& signal,
                              std::int64_t frames) {
  std::vector<float> zeros(kHidden);
  const Tensor start = Tensor::borrow(zeros.data(), {1, 1, kHidden});
  const absl::StatusOr<Tensor> h = start.copy_to(session.device());
  const absl::StatusOr<Tensor> c = start.copy_to(session.device());
  if (!h.ok() || !c.ok()) return (h.ok() ? c : h).status();

  for (std::int64_t first = 0; first < kFrames; first += frames) {
    const Tensor x = Tensor::borrow(&signal[first * kFeatures], {frames, 1, kFeatures});
    absl::Status status =
        session.run({{"x", x}, {"h", *h}, {"c", *c}}, {{"next_h", *h}, {"next_c", *c}});
    if (!status.ok()) return status;
  }
  return h->copy_to(Device::kCpu);
}

absl::StatusOr<float> largest_difference() {
  const absl::StatusOr<fuseline::Model> model = build_lstm();
  if (!model.ok()) return model.status();
  const absl::StatusOr<fuseline::Session> session = fuseline::Session::create(*model);
  if (!session.ok()) return session.status();

  std::vector<float> signal = noise(kFrames * kFeatures, 1);
  const absl::StatusOr<Tensor> by_frame = stream(*session, signal, 1);
  const absl::StatusOr<Tensor> at_once = stream(*session, signal, kFrames);
  if (!by_frame.ok() || !at_once.ok()) return (by_frame.ok() ? at_once : by_frame).status();
  float largest = 0;
  for (std::int64_t i = 0; i < kHidden; ++i) {
    const float difference = std::abs(by_frame->values<float>()[i] - at_once->values<float>()[i]);
    if (std::isnan(difference) || difference > largest) largest = difference;
  }
  return largest;
}

}  // namespace

int main() {
  const absl::StatusOr<float> difference = largest_difference();
  if (!difference.ok()) {
    std::cerr << difference.status() << "\n";
    return 1;
  }
  std::cout << kFrames << " calls against one: largest difference " << *difference << "\n";
  return *difference < 1e-2 ? 0 : 1;
}
