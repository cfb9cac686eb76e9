#include "backends/cuda/backend.h"

#include "backends/cuda/driver/driver.h"

namespace fuseline::cuda {
namespace {

// Any use of the default stream breaks the capture of a blocking stream, in whichever thread. The
// thread's own stream then stands in, which also follows the default stream's work.
CUstream usable_stream(Stream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const bool is_barred =
      driver().cuStreamIsCapturing(stream.handle(), &status) == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  if (status != CU_STREAM_CAPTURE_STATUS_NONE && !is_barred) {
    invalid("the host cannot wait for a stream that is being captured, or read its data");
  }
  return is_barred ? CU_STREAM_PER_THREAD : stream.handle();
}

// Empty for host memory.
std::optional<int> gpu_holding(const void* data) {
  std::array attributes = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  unsigned type = 0;
  int ordinal = 0;
  std::array<void*, 2> values = {&type, &ordinal};
  if (!is_gpu_lost_to_fork()) {
    driver().cuPointerGetAttributes(attributes.size(), attributes.data(), values.data(),
                                    address_of(data));
  }
  return type == CU_MEMORYTYPE_DEVICE ? std::optional(ordinal) : std::nullopt;
}

}  // namespace

absl::StatusOr<Target> probe(int index) {
  return guarded([&]() -> absl::StatusOr<Target> { return gpu(index).target; });
}

std::shared_ptr<void> allocate(std::int64_t bytes, int index) {
  const GpuScope scope(gpu(index));
  CUdeviceptr address = 0;
  const CUresult result = driver().cuMemAlloc(&address, std::max<std::int64_t>(bytes, 1));
  if (result == CUDA_ERROR_OUT_OF_MEMORY) exhausted("the GPU has no room for ", bytes, " bytes");
  check(result, "allocating memory");
  return {pointer_to(address),
          [release = Release()](void* memory) { release(driver().cuMemFree, address_of(memory)); }};
}

std::shared_ptr<void> allocate_page_locked(std::int64_t bytes, int index) {
  const GpuScope scope(gpu(index));
  void* address = nullptr;
  const CUresult result = driver().cuMemHostAlloc(&address, std::max<std::int64_t>(bytes, 1), 0);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) exhausted("cannot lock ", bytes, " bytes of host memory");
  check(result, "allocating page-locked memory");
  return {address,
          [release = Release()](void* memory) { release(driver().cuMemFreeHost, memory); }};
}

void copy(const void* from, void* to, std::int64_t bytes, Stream stream) {
  const GpuScope scope(
      gpu(gpu_holding(from).value_or(gpu_holding(to).value_or(DeviceId::kDefault))));
  CUstream usable = usable_stream(stream);
  poll_interrupt_while_busy(usable);
  enqueue_copy(address_of(from), address_of(to), bytes, usable);
  wait_for(usable);
}

void synchronize(Stream stream, int index) {
  const GpuScope scope(gpu(index));
  CUstream usable = usable_stream(stream);
  poll_interrupt_while_busy(usable);
  wait_for(usable);
}

double time_between_events(const std::function<void()>& work, Stream stream) {
  const GpuScope scope;
  const Owned<CUevent> start = create_event(CU_EVENT_DEFAULT);
  const Owned<CUevent> stop = create_event(CU_EVENT_DEFAULT);
  check(driver().cuEventRecord(start.get(), stream.handle()), "recording an event");
  work();
  check(driver().cuEventRecord(stop.get(), stream.handle()), "recording an event");
  check(driver().cuEventSynchronize(stop.get()), "waiting for the GPU");
  // The header renames it to a version that drivers have only from CUDA 12.8 on.
  const auto elapsed =
      driver().library.function<decltype(&cuEventElapsedTime)>("cuEventElapsedTime");
  float milliseconds = 0;
  check(elapsed(&milliseconds, start.get(), stop.get()), "reading a time");
  return milliseconds * 1e3;
}

}  // namespace fuseline::cuda
