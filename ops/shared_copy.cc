#include "ops/shared_copy.h"

#include <memory>
#include <string_view>

#include "graph/fork.h"
#include "graph/shared_by_key.h"

namespace fuseline {
namespace {

std::string_view bytes_in(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.data()), static_cast<std::size_t>(tensor.size_bytes())};
}

}  // namespace

Tensor shared_copy(const Tensor& copy) {
  constexpr std::int64_t kFewestBytes = 1024;
  if (copy.size_bytes() < kFewestBytes) return copy;
  const std::size_t hash = std::hash<std::string_view>()(bytes_in(copy));
  const ForkGuard guard;
  static auto* const copies = new SharedByKey<std::size_t, Tensor>;
  std::shared_ptr<Tensor> held = copies->find(hash);
  if (held == nullptr || bytes_in(*held) != bytes_in(copy)) {
    held = std::make_shared<Tensor>(copy);
    copies->offer(hash, held);
  }
  return Tensor::borrow(copy.type(), copy.shape(), held->data(), Device::kCpu, held);
}

}  // namespace fuseline
