// Times single calls of Session::run.
#pragma once

#include <functional>
#include <vector>

#include "fuseline/session.h"

namespace fuseline::cli {

// By the wall clock.
double microseconds_of(const std::function<void()>& work);

// Shares the tensors that are there already.
Tensors copies_on(Device device, Tensors tensors);

// The sorted times of single calls after a warm-up, between two events on a GPU. It makes as many
// as fit in `seconds`, but from 5 to 200.
std::vector<double> time_calls(const std::function<void()>& call, Device device, double seconds);

inline double median_of(const std::vector<double>& sorted) { return sorted.at(sorted.size() / 2); }

struct Timing {
  double first_us = 0;           // Of the first call, by the wall clock, with any compilation.
  std::vector<double> calls_us;  // From `time_calls`.
  Tensors outputs;               // Of the last call.

  [[nodiscard]] double median_us() const { return median_of(calls_us); }
};

// With the inputs and outputs on `home`. Calls on host data are timed by the wall clock.
Timing time_session(const Session& session, const Tensors& inputs, Device home, double seconds);

}  // namespace fuseline::cli
