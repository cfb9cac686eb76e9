#include "backends/cuda/execution/modules.h"

#include "backends/cuda/execution/kernel_cache.h"
#include "graph/shared_by_key.h"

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

struct Modules::Loaded {
  Loaded(const Kernel& kernel, const std::string& cubin) {
    CUmodule handle = nullptr;
    check(driver().cuModuleLoadData(&handle, cubin.data()), "loading a kernel");
    module.reset(handle);
    check(driver().cuModuleGetFunction(&function, handle, kernel.entry.c_str()),
          "finding a kernel's entry point");
    lift_launch_limits(function, gpu().target);
  }

  Owned<CUmodule> module;
  CUfunction function = nullptr;
};

Modules::Modules(std::vector<std::shared_ptr<const Kernel>> kernels)
    : kernels_(std::move(kernels)) {
  auto& on_gpu = per_gpu(gpu().device, [] { return SharedByKey<std::string, const Loaded>(); });
  std::vector<std::shared_ptr<const Kernel>> missing;
  for (const std::shared_ptr<const Kernel>& kernel : kernels_) {
    by_source_[kernel->source] = on_gpu.find(kernel->source);
    if (by_source_[kernel->source] == nullptr) missing.push_back(kernel);
  }
  const std::vector<std::string> cubins =
      cached_cubins(missing, gpu().target, kernel_cache_folder());
  for (std::size_t i = 0; i < missing.size(); ++i) {
    const auto loaded = std::make_shared<const Loaded>(*missing[i], cubins[i]);
    by_source_[missing[i]->source] = loaded;
    on_gpu.offer(missing[i]->source, loaded);
  }
}

CUfunction Modules::function(const Kernel& kernel) const {
  const auto found = by_source_.find(kernel.source);
  if (found == by_source_.end()) internal_error("kernel ", kernel.entry, " was not declared");
  return found->second->function;
}

}  // namespace fuseline::cuda
