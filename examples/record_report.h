// What the examples of record functions share: their random numbers, and their table of times.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "fuseline/records.h"

namespace examples {

class Xorshift64 {
 public:
  std::uint64_t next() {
    state_ ^= state_ << 13;
    state_ ^= state_ >> 7;
    state_ ^= state_ << 17;
    return state_;
  }

 private:
  std::uint64_t state_ = 0x2545F4914F6CDD1D;
};

inline void require(const absl::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "%s\n", std::string(status.message()).c_str());
  std::exit(EXIT_FAILURE);
}

template <class T>
T require(absl::StatusOr<T> result) {
  require(result.status());
  return *std::move(result);
}

// Reads the command line `[RECORDS [MODEL.onnx]]`: saves the model if asked, and returns the count.
inline std::size_t read_command_line(int argc, char** argv, const fuseline::Model& model) {
  char* end = nullptr;
  const std::int64_t count = argc > 1 ? std::strtoll(argv[1], &end, 10) : 100'000;
  if (argc > 3 || count < 0 || (argc > 1 && (end == argv[1] || *end != '\0'))) {
    require(
        absl::InvalidArgumentError(std::string("usage: ") + argv[0] + " [RECORDS [MODEL.onnx]]"));
  }
  if (argc > 2) require(model.save(argv[2]));
  return count;
}

// Prints the median time of `work`, after a call to warm up.
template <class Work>
void print_time(const char* what, const Work& work) {
  using Clock = std::chrono::steady_clock;
  work();
  std::vector<double> times;
  const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(200);
  while (times.size() < 3 || Clock::now() < deadline) {
    const Clock::time_point start = Clock::now();
    work();
    times.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
  }
  std::ranges::sort(times);
  std::printf("%-42s %10.1f us\n", what, times[times.size() / 2]);
}

// Times `function`'s graph on one CPU thread and on the GPU, from records on the host to results
// there, beside `plain`, an ordinary way to write it. Fails unless all agree.
template <class Result, class... Arguments, class Plain>
void report(const fuseline::records::Function<Result, Arguments...>& function,
            const std::vector<std::tuple<Arguments...>>& records, const Plain& plain) {
  std::printf("%d live operations, depth %d\n", function.live_operations(), function.depth());
  std::vector<Result> expected(records.size());
  print_time("plain function", [&] {
    std::ranges::transform(records, expected.begin(),
                           [&](const auto& record) { return std::apply(plain, record); });
  });
  const auto time_on = [&](const char* what, const auto& batch) {
    std::vector<Result> results(records.size());
    print_time(what, [&] { require(batch.run(records, results)); });
    if (results != expected) {
      require(absl::InternalError("the results differ from the plain function's"));
    }
  };
  time_on("CPU, one thread",
          require(function.batch({.device = fuseline::Device::kCpu, .threads = 1})));
  const auto gpu = function.batch({.device = fuseline::Device::kCuda});
  if (gpu.ok()) {
    time_on("GPU, with checking, upload and read-back", *gpu);
  } else {
    std::printf("GPU not timed: %s\n", std::string(gpu.status().message()).c_str());
  }
}

}  // namespace examples
