#include "runtime/value_pool.h"

#include <algorithm>
#include <bit>
#include <mutex>

#include "backends/device.h"

namespace fuseline {
namespace {

constexpr std::int64_t kSmallestBlock = 512;
constexpr std::int64_t kLargestBlock = 64 << 20;
constexpr std::int64_t kMostIdleBytes = 128 << 20;

}  // namespace

Tensor ValuePool::take(ElementType type, Extents shape, DeviceId device) {
  const std::int64_t needed = (Dim(element_count(shape)) * size_of(type)).constant();
  if (device.type == Device::kCpu || needed > kLargestBlock) {
    return allocate_tensor(type, std::move(shape), device);
  }
  const auto bytes =
      static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(std::max(needed, kSmallestBlock)));
  std::unique_lock lock(mutex_);
  const std::int64_t generation = generation_;
  auto idle = idle_.extract(bytes);
  if (idle) idle_bytes_ -= bytes;
  lock.unlock();
  const Tensor block = idle ? idle.mapped() : allocate_tensor(ElementType::kUInt8, {bytes}, device);
  const auto give_back = [pool = shared_from_this(), block, generation](void*) {
    pool->give_back(block, generation);
  };
  return Tensor::borrow(type, std::move(shape), block.data(), device.type,
                        std::shared_ptr<void>(block.data(), give_back));
}

void ValuePool::distrust() {
  const std::scoped_lock lock(mutex_);
  ++generation_;
}

void ValuePool::give_back(Tensor block, std::int64_t generation) {
  const std::scoped_lock lock(mutex_);
  const std::int64_t bytes = block.size();
  if (generation != generation_ || idle_bytes_ + bytes > kMostIdleBytes) return;
  idle_bytes_ += bytes;
  idle_.emplace(bytes, std::move(block));
}

}  // namespace fuseline
