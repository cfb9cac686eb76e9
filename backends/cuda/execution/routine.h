#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "backends/cuda/execution/command.h"

namespace fuseline::cuda {

// A number that names one piece of work for the life of the process, as graph keys need.
std::int64_t new_work_id();

// Steps as commands. A run of kernels, matmuls, copies and fills is replayed as one graph.
// Thread-safe.
class Routine {
 public:
  // The steps and the modules outlive the routine.
  Routine(std::span<const Step> steps, const Modules& modules);

  // If so, a caller cannot capture it.
  [[nodiscard]] bool waits_on_host() const { return waits_on_host_; }
  // Whether all of it can be part of a LaunchGraph.
  [[nodiscard]] bool is_recordable() const;

  void enqueue(const Queue& queue) const;

 private:
  struct Task {
    const Node* node;
    std::string label;  // For NVIDIA's profilers.
    Command command;
  };

  struct Segment {
    std::int64_t id = new_work_id();
    bool is_recordable = false;
    std::vector<Task> tasks;
    Locations buffers;  // The inputs and outputs that it touches, if it is recordable.

    void enqueue(const Queue& queue) const;
  };

  std::vector<Segment> segments_;
  bool waits_on_host_ = false;
};

}  // namespace fuseline::cuda
