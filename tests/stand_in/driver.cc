#include <cuda.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <source_location>

#include "tests/stand_in/machine.h"

namespace {

using fuseline::stand_in::Card;

constexpr std::size_t kCardBytes = std::size_t{1} << 30;

struct Allocation {
  std::size_t bytes;
  Card* card;
};

struct State {
  fuseline::stand_in::Machine machine;
  std::mutex mutex;
  std::map<CUdeviceptr, Allocation, std::greater<>> allocations;
};

State& state() {
  static auto* const only = new State;
  return *only;
}

// A context is its card, and any other handle is the card that made it.
Card*& current_card() {
  thread_local Card* card = nullptr;
  return card;
}

int ordinal_of(const Card* card) { return static_cast<int>(card - state().machine.cards.data()); }

void* host_address(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

CUresult require_current(const void* card,
                         std::source_location where = std::source_location::current()) {
  if (card != nullptr && card == current_card()) return CUDA_SUCCESS;
  std::fprintf(stderr, "in the wrong context: %s\n", where.function_name());
  std::abort();
}

template <class Handle>
CUresult make(Handle* handle) {
  *handle = reinterpret_cast<Handle>(current_card());
  return require_current(*handle);
}

// Null for host memory.
Card* owner_of(CUdeviceptr address) {
  const std::scoped_lock lock(state().mutex);
  const auto found = state().allocations.lower_bound(address);
  const bool is_inside =
      found != state().allocations.end() && address < found->first + found->second.bytes;
  return is_inside ? found->second.card : nullptr;
}

CUresult reserve(CUdeviceptr* address, std::size_t bytes) {
  *address = reinterpret_cast<CUdeviceptr>(mmap(
      nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  return require_current(current_card());
}

CUresult add_allocation(CUdeviceptr address, std::size_t bytes) {
  const std::scoped_lock lock(state().mutex);
  state().allocations[address] = {bytes, current_card()};
  current_card()->allocated_bytes += static_cast<std::int64_t>(bytes);
  return CUDA_SUCCESS;
}

CUresult drop_allocation(CUdeviceptr address) {
  require_current(owner_of(address));
  const std::scoped_lock lock(state().mutex);
  current_card()->allocated_bytes -=
      static_cast<std::int64_t>(state().allocations.extract(address).mapped().bytes);
  return CUDA_SUCCESS;
}

}  // namespace

fuseline::stand_in::Machine* stand_in_machine() { return &state().machine; }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, readability-named-parameter)
CUresult cuDriverGetVersion(int* version) {
  *version = state().machine.driver_version;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = static_cast<int>(state().machine.cards.size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  std::snprintf(name, length, "stand-in %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const Card& card = state().machine.cards.at(device);
  const std::map<CUdevice_attribute, int> attributes = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, card.compute_capability / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, card.compute_capability % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 8},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 99 << 10},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, card.has_virtual_memory ? 1 : 0}};
  *value = attributes.at(attribute);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice) {
  *bytes = kCardBytes;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  Card& card = state().machine.cards.at(device);
  card.has_context = true;
  *context = reinterpret_cast<CUcontext>(&card);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(current_card());
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current_card() = reinterpret_cast<Card*>(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = ordinal_of(current_card());
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) { return make(event); }
CUresult cuEventRecord(CUevent event, CUstream) { return require_current(event); }
CUresult cuEventDestroy(CUevent event) { return require_current(event); }
CUresult cuStreamCreate(CUstream* stream, unsigned) { return make(stream); }
CUresult cuStreamDestroy(CUstream stream) { return require_current(stream); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return make(module); }
CUresult cuModuleUnload(CUmodule module) { return require_current(module); }

CUresult cuStreamGetId(CUstream, unsigned long long* id) {  // NOLINT(google-runtime-int)
  *id = ordinal_of(current_card());
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  require_current(module);
  return make(function);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig*, CUfunction function, void**, void**) {
  require_current(function);
  ++current_card()->launches;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  if (bytes > kCardBytes) return CUDA_ERROR_OUT_OF_MEMORY;
  reserve(address, bytes);
  return add_allocation(*address, bytes);
}

CUresult cuMemFree(CUdeviceptr address) { return drop_allocation(address); }

CUresult cuMemHostAlloc(void** memory, std::size_t bytes, unsigned) {
  *memory = new char[bytes];
  return require_current(current_card());
}

CUresult cuMemFreeHost(void* memory) {
  delete[] static_cast<char*>(memory);
  return require_current(current_card());
}

CUresult cuMemGetAllocationGranularity(std::size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *bytes = 2 << 20;
  return current_card()->has_virtual_memory ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t bytes, std::size_t, CUdeviceptr,
                             unsigned long long) {  // NOLINT(google-runtime-int)
  return current_card()->has_virtual_memory ? reserve(address, bytes) : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t bytes) {
  munmap(host_address(address), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle*, std::size_t, const CUmemAllocationProp* where,
                     unsigned long long) {  // NOLINT(google-runtime-int)
  return require_current(&state().machine.cards.at(where->location.id));
}

CUresult cuMemMap(CUdeviceptr address, std::size_t bytes, std::size_t, CUmemGenericAllocationHandle,
                  unsigned long long) {  // NOLINT(google-runtime-int)
  return add_allocation(address, bytes);
}

CUresult cuMemUnmap(CUdeviceptr address, std::size_t) { return drop_allocation(address); }

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream) {
  std::memmove(host_address(to), host_address(from), bytes);
  return require_current(owner_of(from) != nullptr ? owner_of(from) : owner_of(to));
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t bytes, CUstream) {
  std::memset(host_address(to), value, bytes);
  return require_current(owner_of(to));
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  const Card* card = owner_of(address);
  for (unsigned i = 0; i < count && card != nullptr; ++i) {
    int& value = *static_cast<int*>(values[i]);
    if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) value = CU_MEMORYTYPE_DEVICE;
    if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) value = ordinal_of(card);
  }
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name, readability-named-parameter)
