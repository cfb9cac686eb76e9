#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/cuda/runtime/command.h"

namespace fuseline::cuda {

// A number that names one piece of work for the life of the process, as graph keys need.
std::int64_t new_work_id();

// Steps as commands. Those between two waits on the host are replayed as one graph. Thread-safe.
class Routine {
 public:
  // The steps and the modules outlive the routine.
  Routine(std::span<const Step> steps, const Modules& modules);

  // If so, it cannot be captured as a whole.
  [[nodiscard]] bool waits_on_host() const;

  void enqueue(const Queue& queue) const;

 private:
  struct Segment {
    std::int64_t id = new_work_id();
    bool waits_on_host = false;
    bool gains_from_graph = false;
    std::vector<Command> commands;
  };

  std::vector<Segment> segments_;
};

}  // namespace fuseline::cuda
