#include "backends/cuda/runtime/addresses.h"

#include "backends/cuda/backend.h"

namespace fuseline::cuda {

CUdeviceptr DeviceConstants::address(int index) {
  const std::scoped_lock lock(mutex_);
  if (uploaded_.at(index) == nullptr) {
    if (stream_ == nullptr) stream_ = create_stream();
    const Tensor& tensor = tensors_[index];
    std::shared_ptr<void> memory = allocate(tensor.size_bytes());
    enqueue_copy(address_of(tensor.data()), address_of(memory.get()), tensor.size_bytes(),
                 stream_.get());
    wait_for(stream_.get());
    uploaded_[index] = std::move(memory);
  }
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
