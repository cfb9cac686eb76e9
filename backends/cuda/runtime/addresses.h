// From a plan's locations to the addresses of one call.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "backends/cuda/driver.h"
#include "passes/memory_plan.h"

namespace fuseline::cuda {

// An executable's constants. Each is uploaded when its address is first asked for, so a weight that
// a lowering has repacked takes no room on the device. Thread-safe.
class DeviceConstants {
 public:
  // `tensors` outlives this.
  explicit DeviceConstants(const std::vector<Tensor>& tensors)
      : tensors_(tensors), uploaded_(tensors.size()) {}

  CUdeviceptr address(int index);

 private:
  const std::vector<Tensor>& tensors_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<void>> uploaded_;
  Owned<CUstream> stream_;
};

struct Addresses {
  DeviceConstants* constants = nullptr;
  CUdeviceptr arena = 0;
  CUdeviceptr ticket_counter = 0;
  std::vector<CUdeviceptr> inputs;
  std::vector<CUdeviceptr> outputs;
  // Where an IndexAlarm leaves its node: in page-locked memory, or null if no one will look.
  const Node** alarm = nullptr;

  [[nodiscard]] CUdeviceptr of(const Location& location) const;
  [[nodiscard]] void* pointer(const Location& location) const { return pointer_to(of(location)); }
};

}  // namespace fuseline::cuda
