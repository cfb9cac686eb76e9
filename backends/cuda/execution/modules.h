#pragma once

#include <memory>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "backends/cuda/driver/driver.h"
#include "backends/cuda/plan/plan.h"

namespace fuseline::cuda {

// Kernels, compiled for the GPU and loaded onto it, each once in the process.
class Modules {
 public:
  explicit Modules(std::vector<std::shared_ptr<const Kernel>> kernels);

  // Throws unless a kernel with the same source was loaded.
  [[nodiscard]] CUfunction function(const Kernel& kernel) const;

 private:
  struct Loaded;

  std::vector<std::shared_ptr<const Kernel>> kernels_;
  std::unordered_map<std::string_view, std::shared_ptr<const Loaded>> by_source_;
};

}  // namespace fuseline::cuda
