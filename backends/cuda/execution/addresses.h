// From a plan's locations to the addresses of one call.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "backends/cuda/driver/driver.h"
#include "backends/deferred_error.h"
#include "passes/memory_plan.h"

namespace fuseline::cuda {

// An executable's constants. Only those that a plan uses are uploaded, so a weight that a lowering
// has repacked takes no room on the device. Equal data is held once in the process, so no kernel
// may write to it. Thread-safe.
class DeviceConstants {
 public:
  // `tensors` outlives this.
  explicit DeviceConstants(const std::vector<Tensor>& tensors)
      : tensors_(tensors), uploaded_(tensors.size()) {}

  void upload(int index);
  // Of one that has been uploaded.
  [[nodiscard]] CUdeviceptr address(int index) const;

 private:
  const std::vector<Tensor>& tensors_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<void>> uploaded_;
};

// A call's ticket counter and alarm flag, which are zero before it and after it.
constexpr std::int64_t kSignalBytes = 16;

struct Addresses {
  const DeviceConstants* constants = nullptr;
  DeferredError* deferred_error = nullptr;    // Keeps the messages of alarms.
  DeferredError::Word* error_word = nullptr;  // Where a raised alarm goes.
  void* host_word = nullptr;                  // Page-locked, for what the host reads between steps.
  CUdeviceptr signals = 0;
  CUdeviceptr arena = 0;
  std::vector<CUdeviceptr> inputs;
  std::vector<CUdeviceptr> outputs;

  [[nodiscard]] CUdeviceptr ticket_counter() const { return signals; }
  [[nodiscard]] CUdeviceptr alarm_flag() const { return signals + kSignalBytes / 2; }
  [[nodiscard]] CUdeviceptr of(const Location& location) const;
  [[nodiscard]] void* pointer(const Location& location) const { return pointer_to(of(location)); }
};

}  // namespace fuseline::cuda
