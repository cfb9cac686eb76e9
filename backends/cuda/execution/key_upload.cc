#include "backends/cuda/execution/key_upload.h"

#include <array>
#include <mutex>
#include <string>
#include <utility>

#include "backends/cuda/backend.h"
#include "backends/cuda/execution/callers_graphs.h"
#include "backends/cuda/execution/modules.h"
#include "backends/lru_cache.h"

namespace fuseline::cuda {
namespace {

constexpr std::int64_t kKeyBytes = sizeof(RandomKeys::Key);

Tensor key_tensor_at(const std::shared_ptr<void>& memory) {
  return Tensor::borrow(ElementType::kUInt64, {std::tuple_size_v<RandomKeys::Key>}, memory.get(),
                        Device::kCuda);
}

// The key of a call in a caller's graph. Each launch of that begins with a kernel which draws the
// next of a series, as a function on the host would hold the GPU up for far longer.
class CapturedKey {
 public:
  CapturedKey(RandomKeys& keys, int index)
      : step_(keys.step()),
        series_(allocate_page_locked(kKeyBytes, index)),
        on_device_(allocate(kKeyBytes, index)) {
    *static_cast<RandomKeys::Key*>(series_.get()) = keys.next_series();
  }

  [[nodiscard]] Tensor enqueue_draw(CUstream stream) const {
    void* series = series_.get();
    void* key = on_device_.get();
    std::uint64_t step = step_;
    std::array<void*, 3> arguments = {&series, &key, &step};
    const CUlaunchConfig one_thread = {1, 1, 1, 1, 1, 1, 0, stream};
    check(driver().cuLaunchKernelEx(&one_thread, modules_.function(*kernel_), arguments.data(),
                                    nullptr),
          "capturing a random key");
    return key_tensor_at(on_device_);
  }

 private:
  std::shared_ptr<const Kernel> kernel_ = std::make_shared<const Kernel>(
      Kernel{"next_key", "#include \"backends/cuda/kernels/next_key.cuh\"\n"});
  Modules modules_{{kernel_}};
  std::uint64_t step_;
  std::shared_ptr<void> series_;  // On the host, which can set it outside the capture.
  std::shared_ptr<void> on_device_;
};

// The key of the calls on one stream, whose order keeps it until its call is done with it.
struct StreamKey {
  std::mutex mutex;  // Held from the upload until the call is enqueued.
  std::shared_ptr<void> on_device;
};

class KeyUploader {
 public:
  KeyUploader(std::shared_ptr<RandomKeys> keys, int index)
      : keys_(std::move(keys)), index_(index) {}

  void upload(Stream stream, absl::FunctionRef<void(const Tensor&)> enqueue) {
    const GpuScope scope(gpu(index_));
    const Lane lane = Lane::of(stream.handle());
    if (lane.is_captured()) {
      const auto key = std::make_shared<CapturedKey>(*keys_, index_);
      keep_for_graph(lane, key);
      enqueue(key->enqueue_draw(lane.stream));
      return;
    }
    const std::shared_ptr<StreamKey> place = key_of(lane);
    const std::scoped_lock lock(place->mutex);
    const RandomKeys::Key key = keys_->next();  // The driver has read it when the copy returns.
    enqueue_copy(address_of(&key), address_of(place->on_device.get()), kKeyBytes, lane.stream);
    enqueue(key_tensor_at(place->on_device));
  }

 private:
  static constexpr std::size_t kMostStreams = 256;

  // Freeing the key of a stream that has lain unused waits for the GPU.
  std::shared_ptr<StreamKey> key_of(const Lane& lane) {
    std::string name = std::to_string(lane.id);
    const std::scoped_lock lock(mutex_);
    if (const auto* found = streams_.find(name)) return *found;
    auto key = std::make_shared<StreamKey>();
    key->on_device = allocate(kKeyBytes, index_);
    streams_.insert(std::move(name), key);
    return key;
  }

  const std::shared_ptr<RandomKeys> keys_;
  const int index_;
  std::mutex mutex_;
  LruCache<std::shared_ptr<StreamKey>> streams_{kMostStreams};
};

}  // namespace

KeyUpload make_key_upload(std::shared_ptr<RandomKeys> keys, int index) {
  return std::bind_front(&KeyUploader::upload,
                         std::make_shared<KeyUploader>(std::move(keys), index));
}

}  // namespace fuseline::cuda
