#include "backends/cuda/execution/key_upload.h"

#include <mutex>
#include <string>
#include <utility>

#include "backends/cuda/backend.h"
#include "backends/cuda/execution/callers_graphs.h"
#include "backends/lru_cache.h"

namespace fuseline::cuda {
namespace {

constexpr std::int64_t kKeyBytes = sizeof(RandomKeys::Key);

Tensor key_tensor_at(const std::shared_ptr<void>& memory) {
  return Tensor::borrow(ElementType::kUInt64, {std::tuple_size_v<RandomKeys::Key>}, memory.get(),
                        Device::kCuda);
}

// The key of a call in a caller's graph. Each launch of that has the host draw it anew.
struct CapturedKey {
  std::shared_ptr<RandomKeys> keys;
  std::shared_ptr<void> on_host;
  std::shared_ptr<void> on_device;

  static void draw(void* self) {
    const auto& key = *static_cast<CapturedKey*>(self);
    *static_cast<RandomKeys::Key*>(key.on_host.get()) = key.keys->next();
  }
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
      enqueue(capture_upload(lane));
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

  [[nodiscard]] Tensor capture_upload(const Lane& lane) const {
    const auto key = std::make_shared<CapturedKey>(
        CapturedKey{keys_, allocate_page_locked(kKeyBytes, index_), allocate(kKeyBytes, index_)});
    keep_for_graph(lane, key);
    const auto launch = driver().library.function<decltype(&cuLaunchHostFunc)>("cuLaunchHostFunc");
    check(launch(lane.stream, CapturedKey::draw, key.get()), "capturing a random key");
    enqueue_copy(address_of(key->on_host.get()), address_of(key->on_device.get()), kKeyBytes,
                 lane.stream);
    return key_tensor_at(key->on_device);
  }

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
