#include "backends/cuda/execution/addresses.h"

#include <xxhash.h>

#include <random>
#include <string>

#include "backends/cuda/backend.h"
#include "graph/shared_by_key.h"

namespace fuseline::cuda {
namespace {

// The seed is secret, so that no file can be made to collide with another's weights.
std::string content_key(const Tensor& tensor) {
  static const auto kSeed = [] {
    std::random_device device;
    return std::uniform_int_distribution<std::uint64_t>()(device);
  }();
  const XXH128_hash_t hash = XXH3_128bits_withSeed(tensor.data(), tensor.size_bytes(), kSeed);
  return absl::StrCat(tensor.size_bytes(), " ", hash.high64, " ", hash.low64);
}

std::shared_ptr<void> shared_upload(const Tensor& tensor) {
  auto& uploads = per_gpu(gpu().device, [] { return SharedByKey<std::string, void>(); });
  const std::string key = content_key(tensor);
  if (std::shared_ptr<void> memory = uploads.find(key)) return memory;
  std::shared_ptr<void> memory = allocate(tensor.size_bytes(), gpu().device);
  const Owned<CUstream> stream = create_stream();  // The call's own may be part of a capture.
  enqueue_copy(address_of(tensor.data()), address_of(memory.get()), tensor.size_bytes(),
               stream.get());
  wait_for(stream.get());
  uploads.offer(key, memory);
  return memory;
}

}  // namespace

void DeviceConstants::upload(int index) {
  const std::scoped_lock lock(mutex_);
  if (uploaded_.at(index) == nullptr) uploaded_[index] = shared_upload(tensors_[index]);
}

CUdeviceptr DeviceConstants::address(int index) const {
  if (uploaded_.at(index) == nullptr) internal_error("constant ", index, " is not on the GPU");
  return address_of(uploaded_[index].get());
}

CUdeviceptr Addresses::of(const Location& location) const {
  switch (location.space) {
    case Space::kInput:
      return inputs.at(location.index) + location.offset;
    case Space::kOutput:
      return outputs.at(location.index) + location.offset;
    case Space::kConstant:
      return constants->address(location.index) + location.offset;
    case Space::kArena:
      break;
  }
  return arena + location.offset;
}

}  // namespace fuseline::cuda
