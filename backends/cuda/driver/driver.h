// CUDA's driver API, opened on first use, and owners for its handles.
#pragma once

#include <cuda.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <type_traits>

#include "backends/cuda/driver/shared_library.h"
#include "backends/target.h"

namespace fuseline::cuda {

// The functions that every driver of CUDA 12 has.
struct Driver {
  SharedLibrary library{"libcuda.so.1"};
  FUSELINE_IMPORT(cuCtxGetCurrent);
  FUSELINE_IMPORT(cuCtxGetDevice);
  FUSELINE_IMPORT(cuCtxSetCurrent);
  FUSELINE_IMPORT(cuDeviceGetAttribute);
  FUSELINE_IMPORT(cuDeviceGetCount);
  FUSELINE_IMPORT(cuDeviceGetName);
  FUSELINE_IMPORT(cuDevicePrimaryCtxRetain);
  FUSELINE_IMPORT(cuDeviceTotalMem);
  FUSELINE_IMPORT(cuDriverGetVersion);
  FUSELINE_IMPORT(cuEventCreate);
  FUSELINE_IMPORT(cuEventDestroy);
  FUSELINE_IMPORT(cuEventQuery);
  FUSELINE_IMPORT(cuEventRecord);
  FUSELINE_IMPORT(cuEventSynchronize);
  FUSELINE_IMPORT(cuFuncGetAttribute);
  FUSELINE_IMPORT(cuFuncSetAttribute);
  FUSELINE_IMPORT(cuGetErrorString);
  FUSELINE_IMPORT(cuGraphDestroy);
  FUSELINE_IMPORT(cuGraphExecDestroy);
  FUSELINE_IMPORT(cuGraphGetNodes);
  FUSELINE_IMPORT(cuGraphInstantiateWithFlags);
  FUSELINE_IMPORT(cuGraphLaunch);
  FUSELINE_IMPORT(cuGraphMemcpyNodeGetParams);
  FUSELINE_IMPORT(cuGraphMemsetNodeGetParams);
  FUSELINE_IMPORT(cuGraphNodeGetType);
  FUSELINE_IMPORT(cuGraphRetainUserObject);
  FUSELINE_IMPORT(cuInit);
  FUSELINE_IMPORT(cuLaunchKernelEx);
  FUSELINE_IMPORT(cuMemAddressFree);
  FUSELINE_IMPORT(cuMemAddressReserve);
  FUSELINE_IMPORT(cuMemAlloc);
  FUSELINE_IMPORT(cuMemCreate);
  FUSELINE_IMPORT(cuMemFree);
  FUSELINE_IMPORT(cuMemFreeHost);
  FUSELINE_IMPORT(cuMemGetAllocationGranularity);
  FUSELINE_IMPORT(cuMemGetInfo);
  FUSELINE_IMPORT(cuMemHostAlloc);
  FUSELINE_IMPORT(cuMemMap);
  FUSELINE_IMPORT(cuMemRelease);
  FUSELINE_IMPORT(cuMemSetAccess);
  FUSELINE_IMPORT(cuMemUnmap);
  FUSELINE_IMPORT(cuMemcpyAsync);
  FUSELINE_IMPORT(cuMemsetD8Async);
  FUSELINE_IMPORT(cuModuleGetFunction);
  FUSELINE_IMPORT(cuModuleLoadData);
  FUSELINE_IMPORT(cuModuleUnload);
  FUSELINE_IMPORT(cuPointerGetAttribute);
  FUSELINE_IMPORT(cuPointerGetAttributes);
  FUSELINE_IMPORT(cuStreamBeginCapture);
  FUSELINE_IMPORT(cuStreamCreate);
  FUSELINE_IMPORT(cuStreamDestroy);
  FUSELINE_IMPORT(cuStreamEndCapture);
  FUSELINE_IMPORT(cuStreamGetId);
  FUSELINE_IMPORT(cuStreamIsCapturing);
  FUSELINE_IMPORT(cuStreamQuery);
  FUSELINE_IMPORT(cuStreamSynchronize);
  FUSELINE_IMPORT(cuTensorMapEncodeTiled);
  FUSELINE_IMPORT(cuThreadExchangeStreamCaptureMode);
  FUSELINE_IMPORT(cuUserObjectCreate);
  FUSELINE_IMPORT(cuUserObjectRelease);

  // CUDA 13's header has only a later version of this, which the first drivers of CUDA 12 lack.
  using GetCaptureInfo = CUresult (*)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                      const CUgraphNode**, std::size_t*);
  GetCaptureInfo get_capture_info = library.function<GetCaptureInfo>("cuStreamGetCaptureInfo_v2");
};

// Throws kUnavailable if there is no driver.
const Driver& driver();

// Throws unless `result` is success. `doing` completes "CUDA failed while ...".
void check(CUresult result, const char* doing);

struct Gpu {
  CUdevice device;
  CUcontext context;
  Target target;
  std::int64_t memory_bytes;
  bool has_virtual_memory;  // Some virtual GPUs do not.
};

// Throws kUnavailable if there is no usable one, as in the child of a process that used it.
const Gpu& gpu(int index);
// That of this thread's innermost GpuScope, or else the default one.
const Gpu& gpu();

// The same, but null where that would be the default one, which it then does not open.
const Gpu* gpu_in_scope();

// What `make` gives on its first call for the GPU `index`. Each lambda has items of its own, which
// are never destroyed, since static sessions may outlive them.
template <class Make>
auto& per_gpu(int index, const Make& make) {
  constexpr int kMostGpus = 64;
  static constinit std::array<std::atomic<decltype(make())*>, kMostGpus> items = {};
  static constinit std::mutex mutex;
  if (auto* item = items.at(index).load()) return *item;
  const std::scoped_lock lock(mutex);
  if (items[index] == nullptr) items[index] = new auto(make());
  return *items[index].load();
}

// Whether this process was forked from one that had opened a GPU. Its handles are then dead.
bool is_gpu_lost_to_fork();

// Makes a GPU's context current, and lets this thread allocate and wait although a stream is
// being captured. Every call into CUDA, but those of a Release, is made inside one.
class GpuScope {
 public:
  explicit GpuScope(const Gpu& entered = gpu());
  GpuScope(const GpuScope&) = delete;
  GpuScope& operator=(const GpuScope&) = delete;
  ~GpuScope();

 private:
  const Gpu* previous_gpu_;
  CUcontext previous_context_ = nullptr;
  CUstreamCaptureMode previous_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Destroys what was made in the same GpuScope as itself, in that GPU's context. It is for
// destructors, and ignores errors: there is no one to tell, and at exit the driver may be gone.
class Release {
 public:
  template <class... Arguments>
  void operator()(CUresult (*destroy)(Arguments...),
                  std::type_identity_t<Arguments>... arguments) const {
    if (is_gpu_lost_to_fork()) return;
    const GpuScope scope(owner_ != nullptr ? *owner_ : gpu());
    destroy(arguments...);
  }

  void operator()(CUevent event) const { (*this)(driver().cuEventDestroy, event); }
  void operator()(CUgraph graph) const { (*this)(driver().cuGraphDestroy, graph); }
  void operator()(CUgraphExec graph) const { (*this)(driver().cuGraphExecDestroy, graph); }
  void operator()(CUmodule module) const { (*this)(driver().cuModuleUnload, module); }
  void operator()(CUstream stream) const { (*this)(driver().cuStreamDestroy, stream); }

 private:
  const Gpu* owner_ = gpu_in_scope();
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release>;

Owned<CUevent> create_event(CUevent_flags flags);
// It does not wait for the default stream, nor that for it.
Owned<CUstream> create_stream();

// Host and device share one address space, so the driver's addresses are also pointers.
inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}
inline void* pointer_to(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void enqueue_copy(CUdeviceptr from, CUdeviceptr to, std::int64_t bytes, CUstream stream);
void enqueue_fill(CUdeviceptr to, std::uint8_t value, std::int64_t bytes, CUstream stream);
void wait_for(CUstream stream);
// Comes before a call that blocks on the stream. Under an InterruptScope it waits for the stream's
// work, or throws and leaves that running. Otherwise it does nothing.
void poll_interrupt_while_busy(CUstream stream);

}  // namespace fuseline::cuda
