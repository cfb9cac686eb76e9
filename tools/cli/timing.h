// Times single calls of Session::run.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "fuseline/session.h"

namespace fuseline::cli {

struct Span {
  double start_us = 0;  // On a steady clock.
  double us = 0;
};

// By the wall clock.
Span span_of(const std::function<void()>& work);

// Shares the tensors that are there already.
Tensors copies_on(Device device, Tensors tensors);

// Single calls after a warm-up, timed between two events on a GPU. It makes as many
// as fit in `seconds`, but from 5 to 200.
std::vector<Span> time_calls(const std::function<void()>& call, Device device, double seconds);

double median_of(std::vector<Span> spans);

struct Timing {
  Span first;               // The first call, by the wall clock, with any compilation.
  std::vector<Span> calls;  // From `time_calls`.
  Tensors outputs;          // Of the last call.

  [[nodiscard]] double median_us() const { return median_of(calls); }
  [[nodiscard]] double min_us() const { return std::ranges::min(calls, {}, &Span::us).us; }
  [[nodiscard]] double max_us() const { return std::ranges::max(calls, {}, &Span::us).us; }
};

// With the inputs and outputs on `home`. Calls on host data are timed by the wall clock.
Timing time_session(const Session& session, const Tensors& inputs, Device home, double seconds);

}  // namespace fuseline::cli
