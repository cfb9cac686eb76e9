#pragma once

#include <string>

#include "fuseline/tensor.h"

namespace fuseline {

// All that passes and planning know of a device, so that both run without having it.
struct Target {
  Device device = Device::kCpu;
  std::string name = "cpu";
  int compute_capability = 0;   // 90 for sm_90.
  int processors = 1;           // Multiprocessors, or CPU threads.
  int shared_memory_bytes = 0;  // The most that one block can have.
  // Whether the kernels that need wgmma, TMA and clusters are used. Clearing it on an sm_90 card
  // forces the general path that other cards take.
  bool hopper_kernels = false;

  static Target h100() { return {Device::kCuda, "NVIDIA H100", 90, 132, 227 << 10, true}; }
  static Target a100() { return {Device::kCuda, "NVIDIA A100", 80, 108, 163 << 10, false}; }
};

}  // namespace fuseline
