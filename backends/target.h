#pragma once

#include <string>
#include <utility>

#include "fuseline/options.h"
#include "passes/slicing/slicing.h"

namespace fuseline {

// A device of this machine.
struct DeviceId {
  static constexpr int kDefault = kDefaultGpu;

  // NOLINTNEXTLINE(google-explicit-constructor)
  DeviceId(Device kind = Device::kCpu, int ordinal = kDefault) : type(kind), index(ordinal) {}

  Device type;
  int index;  // CUDA's ordinal.
};

// All that back ends know of a device while they fuse and plan, so that both run without having it.
struct Target {
  static constexpr int kLeastSharedMemoryBytes = 99 << 10;  // Of any GPU that Fuseline takes.

  Device device = Device::kCpu;
  std::string name = "cpu";
  int compute_capability = 0;   // 90 for sm_90.
  int processors = 1;           // Multiprocessors, or CPU threads.
  int shared_memory_bytes = 0;  // The most that one block can have.
  // What kernels may use beyond sm_80's mma.sync and cp.async. Lowerings ask for these, and not for
  // an architecture.
  bool has_warpgroup_mma = false;  // With the TMA that feeds it.
  bool has_clusters = false;
  int index = DeviceId::kDefault;
  bool is_stand_in = false;  // A newer card runs its kernels, which are then compiled to PTX.

  [[nodiscard]] DeviceId id() const { return {device, index}; }

  static Target gpu(std::string name, int capability, int processors, int shared_memory_bytes) {
    return {Device::kCuda,       std::move(name),  capability,      processors,
            shared_memory_bytes, capability == 90, capability == 90};
  }
  static Target h100() { return gpu("NVIDIA H100", 90, 132, 227 << 10); }
  static Target a100() { return gpu("NVIDIA A100", 80, 108, 163 << 10); }
  static Target a10() { return gpu("NVIDIA A10", 86, 72, kLeastSharedMemoryBytes); }

  // The same card on the general path, which every card can take.
  [[nodiscard]] Target general() const {
    Target plain = *this;
    plain.has_warpgroup_mma = plain.has_clusters = false;
    plain.shared_memory_bytes = kLeastSharedMemoryBytes;
    return plain;
  }
};

// What a back end chooses its passes and its kernels by.
struct PassOptions {
  Target target;
  Precision precision = Precision::kFast;
  bool fusion = true;
  Slicing slicing;
};

}  // namespace fuseline
