// Times single calls of Session::run, with the data where the session runs.
#pragma once

#include <functional>
#include <vector>

#include "fuseline/session.h"

namespace fuseline::cli {

// By the wall clock.
double microseconds_of(const std::function<void()>& work);

struct Timing {
  double first_us = 0;           // Of the first call, by the wall clock, with any compilation.
  std::vector<double> calls_us;  // Sorted. On a GPU, each is between two events.
  Tensors outputs;               // Of the last call, on the host.

  [[nodiscard]] double median_us() const { return calls_us.at(calls_us.size() / 2); }
};

// Calls for about `seconds`, and at least five times, after warming up.
Timing time_session(const Session& session, const Tensors& inputs, double seconds);

Tensors copies_on(Device device, Tensors tensors);

}  // namespace fuseline::cli
