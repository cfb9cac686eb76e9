#include "backends/cuda/execution/arena.h"

#include "graph/dim.h"

namespace fuseline::cuda {
namespace {

CUmemAllocationProp device_memory_properties() {
  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = gpu().device;
  return properties;
}

std::int64_t device_page_bytes() {
  const CUmemAllocationProp properties = device_memory_properties();
  std::size_t bytes = 0;
  check(driver().cuMemGetAllocationGranularity(&bytes, &properties,
                                               CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
        "reading the page size");
  return static_cast<std::int64_t>(bytes);
}

CUresult map_new_memory(CUdeviceptr at, std::int64_t bytes) {
  const Driver& api = driver();
  const CUmemAllocationProp properties = device_memory_properties();
  CUmemGenericAllocationHandle memory = 0;
  CUresult result = api.cuMemCreate(&memory, bytes, &properties, 0);
  if (result != CUDA_SUCCESS) return result;
  result = api.cuMemMap(at, bytes, 0, memory, 0);
  api.cuMemRelease(memory);  // The mapping now keeps it alive.
  if (result != CUDA_SUCCESS) return result;
  const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  result = api.cuMemSetAccess(at, bytes, &access, 1);
  if (result != CUDA_SUCCESS) api.cuMemUnmap(at, bytes);
  return result;
}

}  // namespace

Arena::Arena(std::int64_t capacity)
    : page_bytes_(gpu().has_virtual_memory ? device_page_bytes() : 0), capacity_(capacity) {
  if (page_bytes_ == 0) return;
  capacity_ = round_up(capacity, page_bytes_);
  check(driver().cuMemAddressReserve(&base_, capacity_, 0, 0, 0), "reserving addresses");
}

Arena::~Arena() {
  if (page_bytes_ == 0) {
    if (mapped_ > 0) release_(driver().cuMemFree, base_);
    return;
  }
  CUdeviceptr at = base_;
  for (const std::int64_t bytes : chunks_) {
    release_(driver().cuMemUnmap, at, bytes);
    at += bytes;
  }
  release_(driver().cuMemAddressFree, base_, capacity_);
}

bool Arena::allocate_once(std::int64_t bytes) {
  const CUresult result = driver().cuMemAlloc(&base_, bytes);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return false;
  check(result, "allocating the workspace");
  capacity_ = mapped_ = bytes;
  return true;
}

bool Arena::grow_to(std::int64_t bytes) {
  if (bytes <= mapped_) return true;
  if (bytes > capacity_) return false;
  if (page_bytes_ == 0) return allocate_once(bytes);
  const std::int64_t more = round_up(bytes, page_bytes_) - mapped_;
  const CUresult result = map_new_memory(base_ + mapped_, more);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return false;
  check(result, "growing the workspace");
  chunks_.push_back(more);
  mapped_ += more;
  return true;
}

}  // namespace fuseline::cuda
