#include "tools/conformance/guarded_buffer.h"

#include <algorithm>

#include "backends/device.h"
#include "graph/host_tensor.h"

namespace fuseline {
namespace {

constexpr std::int64_t kGuardBytes = 1024;
constexpr std::uint8_t kPoison = 0xFF;

}  // namespace

GuardedBuffer::GuardedBuffer(const Tensor& model, Device device, Fit fit)
    : guard_bytes_(fit == Fit::kExact ? 0 : kGuardBytes),
      offset_(guard_bytes_ + (fit == Fit::kMisaligned ? size_of(model.type()) : 0)),
      bytes_(allocate_tensor(ElementType::kUInt8, {offset_ + model.size_bytes() + guard_bytes_},
                             device)),
      tensor_(Tensor::borrow(model.type(), model.shape(),
                             static_cast<std::byte*>(bytes_.data()) + offset_, device)) {
  poison();
}

void GuardedBuffer::poison() const {
  const Tensor filled = host_tensor(ElementType::kUInt8, bytes_.shape());
  std::ranges::fill(filled.values<std::uint8_t>(), kPoison);
  copy_tensor(filled, bytes_);
}

bool GuardedBuffer::guards_hold() const {
  if (guard_bytes_ == 0) return true;
  const Tensor copy = copy_of(bytes_, Device::kCpu);
  const std::span<std::uint8_t> bytes = copy.values<std::uint8_t>();
  return std::ranges::count(bytes.first(offset_), kPoison) == offset_ &&
         std::ranges::count(bytes.last(guard_bytes_), kPoison) == guard_bytes_;
}

}  // namespace fuseline
