#include "backends/cuda/runtime/modules.h"

#include "backends/cuda/runtime/kernel_cache.h"

namespace fuseline::cuda {
namespace {

// Lifts the default limits on shared memory and cluster size, so that a plan may ask for any.
void lift_launch_limits(CUfunction function, const Target& target) {
  const Driver& api = driver();
  int static_bytes = 0;
  check(api.cuFuncGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function),
        "describing a kernel");
  check(api.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                               target.shared_memory_bytes - static_bytes),
        "raising a kernel's shared memory");
  if (target.compute_capability >= 90) {
    check(api.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
          "raising a kernel's cluster size");
  }
}

}  // namespace

Modules::Modules(std::vector<std::shared_ptr<const Kernel>> kernels)
    : kernels_(std::move(kernels)) {
  const Target& target = gpu().target;
  const std::vector<std::string> cubins = cached_cubins(kernels_, target, kernel_cache_folder());
  for (std::size_t i = 0; i < kernels_.size(); ++i) {
    CUmodule module = nullptr;
    check(driver().cuModuleLoadData(&module, cubins[i].data()), "loading a kernel");
    modules_.emplace_back(module);
    CUfunction function = nullptr;
    check(driver().cuModuleGetFunction(&function, module, kernels_[i]->entry.c_str()),
          "finding a kernel's entry point");
    lift_launch_limits(function, target);
    by_source_[kernels_[i]->source] = function;
  }
}

CUfunction Modules::function(const Kernel& kernel) const {
  const auto found = by_source_.find(kernel.source);
  if (found == by_source_.end()) internal_error("kernel ", kernel.entry, " was not declared");
  return found->second;
}

}  // namespace fuseline::cuda
