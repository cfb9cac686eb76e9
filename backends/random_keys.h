// Where the keys of a session's random ops come from; see ops/random.h.
#pragma once

#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <random>

#include "absl/functional/function_ref.h"
#include "fuseline/stream.h"
#include "fuseline/tensor.h"

namespace fuseline {

// Thread-safe.
class RandomKeys {
 public:
  using Key = std::array<std::uint64_t, 2>;

  // Without a seed, no two sessions have the same keys, nor a process and its forked child.
  explicit RandomKeys(std::optional<std::uint64_t> seed = {})
      : seed_(seed ? *seed : entropy()), is_seeded_(seed.has_value()) {}

  // The same key for every call, so that results can be compared.
  static std::shared_ptr<RandomKeys> repeating() {
    auto keys = std::make_shared<RandomKeys>(0);
    keys->step_ = 0;
    return keys;
  }

  Key next() { return take(1); }

  // The first of more keys than anything could draw, which no other call gets. The call's number
  // rises by `step` from each to the next.
  Key next_series() { return take(std::uint64_t{1} << 40); }
  [[nodiscard]] std::uint64_t step() const { return step_; }

 private:
  Key take(std::uint64_t count) {
    return {is_seeded_ ? seed_ : seed_ + getpid(), calls_.fetch_add(count * step_)};
  }

  static std::uint64_t entropy() {
    std::random_device device;
    return std::uniform_int_distribution<std::uint64_t>()(device);
  }

  const std::uint64_t seed_;
  const bool is_seeded_;
  std::uint64_t step_ = 1;
  std::atomic<std::uint64_t> calls_ = 0;
};

// Calls `enqueue` with a tensor on a GPU, which holds a new key for the work that it puts on the
// stream: each time that work runs, if the stream is being captured. It waits for nothing.
using KeyUpload = std::function<void(Stream, absl::FunctionRef<void(const Tensor& key)> enqueue)>;

}  // namespace fuseline
