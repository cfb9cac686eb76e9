#include "backends/cuda/driver/driver.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <thread>
#include <utility>

#include "backends/cuda/driver/toolkit.h"
#include "graph/error.h"
#include "graph/interrupt.h"

namespace fuseline::cuda {
namespace {

constexpr const char* kForkAdvice =
    "CUDA does not survive fork, and this process was forked from one that had used it. Start "
    "workers with \"spawn\" or \"forkserver\", or before the first use of the GPU";

std::atomic<bool>& gpu_lost_to_fork() {
  static constinit std::atomic<bool> is_lost = false;
  return is_lost;
}

const Gpu*& innermost_gpu() {
  thread_local constinit const Gpu* innermost = nullptr;
  return innermost;
}

template <class... Parts>
[[noreturn]] void no_usable_gpu(const Parts&... parts) {
  throw Error(absl::StatusCode::kUnavailable, absl::StrCat(parts...));
}

const char* driver_message(CUresult result) {
  const char* text = nullptr;
  return driver().cuGetErrorString(result, &text) == CUDA_SUCCESS ? text : "unknown error";
}

int device_attribute(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, attribute, device), "describing the GPU");
  return value;
}

Target target_of(CUdevice device) {
  std::array<char, 256> name = {};
  check(driver().cuDeviceGetName(name.data(), name.size(), device), "naming the GPU");
  const int capability =
      10 * device_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
      device_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  return Target::gpu(
      name.data(), capability, device_attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      device_attribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN));
}

// The card as FUSELINE_CUDA_AS describes it, if that is set.
Target as_described(Target card) {
  const char* wanted = std::getenv("FUSELINE_CUDA_AS");  // NOLINT(concurrency-mt-unsafe)
  if (wanted == nullptr || *wanted == '\0') return card;
  for (const Target& older : {Target::a100(), Target::a10()}) {
    if (wanted != absl::StrCat("sm_", older.compute_capability)) continue;
    if (older.compute_capability > card.compute_capability) break;
    Target described =
        Target::gpu(absl::StrCat(card.name, " as ", wanted), older.compute_capability,
                    card.processors, std::min(card.shared_memory_bytes, older.shared_memory_bytes));
    described.is_stand_in = true;
    return described;
  }
  invalid("FUSELINE_CUDA_AS must be sm_80 or sm_86, and no newer than the ", card.name, "; it is '",
          wanted, "'");
}

// Returns the index of the default GPU.
int start_cuda() {
  require_recent_driver();
  const Driver& api = driver();
  if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) {
    // That is the driver's answer when another library started CUDA before the fork.
    no_usable_gpu("CUDA did not start: ",
                  result == CUDA_ERROR_NOT_INITIALIZED ? kForkAdvice : driver_message(result));
  }
  pthread_atfork(nullptr, nullptr, [] { gpu_lost_to_fork() = true; });

  CUdevice device = 0;
  // Asking for the device without a context would show as an error under compute-sanitizer.
  CUcontext current = nullptr;
  check(api.cuCtxGetCurrent(&current), "finding the current GPU");
  if (current != nullptr) check(api.cuCtxGetDevice(&device), "finding the current GPU");
  return device;
}

int count_gpus() {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "counting the GPUs");
  return count;
}

Gpu open_gpu(int index) {
  const Driver& api = driver();
  Gpu opened = {.device = index, .target = as_described(target_of(index))};
  opened.target.index = index;
  if (opened.target.compute_capability < 80) {
    no_usable_gpu("the ", opened.target.name, " is sm_", opened.target.compute_capability,
                  ", and sm_80 or later is needed");
  }
  // Before the context, which takes the card's memory even if nothing can run there.
  nvrtc_library();
  cublas_library();
  opened.has_virtual_memory =
      device_attribute(index, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) != 0;
  std::size_t memory = 0;
  check(api.cuDeviceTotalMem(&memory, opened.device), "describing the GPU");
  opened.memory_bytes = static_cast<std::int64_t>(memory);
  if (const CUresult result = api.cuDevicePrimaryCtxRetain(&opened.context, opened.device);
      result != CUDA_SUCCESS) {
    no_usable_gpu("the ", opened.target.name, " cannot be used: ", driver_message(result));
  }
  return opened;
}

}  // namespace

const Driver& driver() {
  static const Driver* const api = new Driver;  // Never destroyed: static sessions may outlive it.
  return *api;
}

void check(CUresult result, const char* doing) {
  if (result == CUDA_SUCCESS) return;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) exhausted("the GPU ran out of memory while ", doing);
  internal_error("CUDA failed while ", doing, ": ", driver_message(result));
}

bool is_gpu_lost_to_fork() { return gpu_lost_to_fork(); }

const Gpu& gpu(int index) {
  if (is_gpu_lost_to_fork()) no_usable_gpu(kForkAdvice);
  static const int kDefaultIndex = start_cuda();
  if (index == DeviceId::kDefault) index = kDefaultIndex;
  static const int kCount = count_gpus();
  if (index < 0 || index >= kCount)
    no_usable_gpu("there is no GPU ", index, "; this process sees ", kCount);
  return per_gpu(index, [index] { return open_gpu(index); });
}

const Gpu* gpu_in_scope() { return innermost_gpu(); }

const Gpu& gpu() {
  return innermost_gpu() != nullptr && !is_gpu_lost_to_fork() ? *innermost_gpu()
                                                              : gpu(DeviceId::kDefault);
}

// A thread without a context keeps this one, as it would after any call of CUDA's run time.
GpuScope::GpuScope(const Gpu& entered) : previous_gpu_(std::exchange(innermost_gpu(), &entered)) {
  driver().cuCtxGetCurrent(&previous_context_);
  if (previous_context_ == entered.context) {
    previous_context_ = nullptr;
  } else {
    driver().cuCtxSetCurrent(entered.context);
  }
  driver().cuThreadExchangeStreamCaptureMode(&previous_mode_);
}

GpuScope::~GpuScope() {
  innermost_gpu() = previous_gpu_;
  driver().cuThreadExchangeStreamCaptureMode(&previous_mode_);
  if (previous_context_ != nullptr) driver().cuCtxSetCurrent(previous_context_);
}

Owned<CUevent> create_event(CUevent_flags flags) {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, flags), "creating an event");
  return Owned<CUevent>(event);
}

Owned<CUstream> create_stream() {
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "creating a stream");
  return Owned<CUstream>(stream);
}

void enqueue_copy(CUdeviceptr from, CUdeviceptr to, std::int64_t bytes, CUstream stream) {
  if (bytes > 0) check(driver().cuMemcpyAsync(to, from, bytes, stream), "copying");
}

void enqueue_fill(CUdeviceptr to, std::uint8_t value, std::int64_t bytes, CUstream stream) {
  if (bytes > 0) check(driver().cuMemsetD8Async(to, value, bytes, stream), "filling memory");
}

void wait_for(CUstream stream) {
  check(driver().cuStreamSynchronize(stream), "waiting for the GPU");
}

// It spins, as the driver does, until a nap is a small part of the wait.
void poll_interrupt_while_busy(CUstream stream) {
  constexpr std::chrono::milliseconds kSpin(20);
  constexpr std::chrono::microseconds kNap(100);
  if (!is_interruptible()) return;
  const auto first_nap = std::chrono::steady_clock::now() + kSpin;
  while (driver().cuStreamQuery(stream) == CUDA_ERROR_NOT_READY) {
    poll_interrupt();
    if (std::chrono::steady_clock::now() > first_nap) std::this_thread::sleep_for(kNap);
  }
}

}  // namespace fuseline::cuda
