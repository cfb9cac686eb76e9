// A long life of calls on one Session, for tests that its memory stays flat.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "examples/models.h"
#include "fuseline/session.h"
#include "tests/support/resources.h"
#include "tests/support/switches.h"
#include "tools/conformance/inputs.h"

namespace fuseline {

// A triangle block at 500 shapes, which is more than any cache of plans or graphs holds.
class Endurance {
 public:
  // Takes every shape a few times, so that the caches are full and the workspace has its size.
  explicit Endurance(Device device)
      : session_(
            value_or_throw(Session::create(value_or_throw(examples::triangle_block(kWidth, kWidth)),
                                           {.device = device, .threads = 1}))),
        data_(value_or_throw(
            random_tensor(ElementType::kFloat32, {kBatches, kSides, kSides, kWidth}, 0)
                .copy_to(device))) {
    for (int call = 0; call < 3 * kShapes; ++call) run(call / 3);
  }

  // 100,000 calls in a large test, and else 2,000. They come in pairs, as the second makes a graph.
  void run_many() {
    const int calls = large_tests_are_wanted() ? 100'000 : 2'000;
    for (int call = 0; call < calls; call += 2) {
      const auto shape = static_cast<int>(random_() % kShapes);
      run(shape);
      run(shape);
    }
  }

 private:
  static constexpr int kWidth = 32;
  static constexpr int kBatches = 100;
  static constexpr int kSides = 5;
  static constexpr int kShapes = kBatches * kSides;

  void run(int shape) {
    const std::int64_t batch = 1 + shape / kSides;
    const std::int64_t n = 1 + shape % kSides;
    const auto view = [&](Extents extents) {
      return Tensor::borrow(data_.type(), std::move(extents), data_.data(), data_.device());
    };
    value_or_throw(
        session_.run({{"x", view({batch, n, n, kWidth})}, {"mask", view({batch, n, n})}}));
  }

  Session session_;
  Tensor data_;
  std::mt19937 random_;
};

}  // namespace fuseline
