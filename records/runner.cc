#include <algorithm>
#include <mutex>

#include "backends/device.h"
#include "graph/fork.h"
#include "graph/host_tensor.h"
#include "records/verify.h"

namespace fuseline::records::detail {
namespace {

// A call works through its records in chunks of about this many bytes of tensors. They stay in a
// CPU core's cache between packing, computing and unpacking; a GPU wants few, large transfers.
constexpr std::int64_t kCpuChunkBytes = 512 << 10;
constexpr std::int64_t kGpuChunkBytes = 16 << 20;
constexpr std::int64_t kFieldAlignment = 64;

std::int64_t bytes_per_record(const Codec& codec) {
  std::int64_t bytes = 0;
  for (const Field& field : codec.inputs()) bytes += field.bytes();
  for (const Field& field : codec.outputs()) bytes += field.bytes();
  return bytes;
}

}  // namespace

// Host memory for the tensors of a chunk. For a GPU it is page-locked, which doubles the speed of
// transfers.
class ChunkMemory {
 public:
  ChunkMemory(const Codec& codec, std::int64_t capacity, DeviceId device) : capacity_(capacity) {
    const std::int64_t bytes =
        capacity * bytes_per_record(codec) +
        kFieldAlignment * (std::ssize(codec.inputs()) + std::ssize(codec.outputs()));
    memory_ = allocate_for_transfers(bytes, device);
  }

  [[nodiscard]] std::int64_t capacity() const { return capacity_; }

  // The inputs and the outputs.
  [[nodiscard]] std::pair<Tensors, Tensors> tensors(const Codec& codec, std::int64_t count) const {
    auto* next = static_cast<std::byte*>(memory_.get());
    const auto place = [&](const std::vector<Field>& fields) {
      Tensors placed;
      for (const Field& field : fields) {
        placed[field.name] = Tensor::borrow(field.type, {count, field.width()}, next);
        next += round_up(count * field.bytes(), kFieldAlignment);
      }
      return placed;
    };
    return {place(codec.inputs()), place(codec.outputs())};
  }

 private:
  std::int64_t capacity_;
  std::shared_ptr<void> memory_;
};

struct Runner::State {
  Compiled function;
  Session session;
  int gpu_index;
  std::int64_t chunk_records;

  ForkSafeMutex mutex;
  std::vector<ChunkMemory> idle;  // Each call in flight has taken one.

  ChunkMemory take_memory(std::int64_t count) {
    // Throws in a forked child, which may lack the parent's page-locked memory.
    if (session.device() == Device::kCuda) find_target(Device::kCuda, 0, gpu_index);
    const std::scoped_lock lock(mutex);
    while (!idle.empty()) {
      ChunkMemory memory = std::move(idle.back());
      idle.pop_back();
      if (memory.capacity() >= count) return memory;
    }
    return {*function.codec, count, {session.device(), gpu_index}};
  }

  void return_memory(ChunkMemory memory) {
    const std::scoped_lock lock(mutex);
    idle.push_back(std::move(memory));
  }
};

absl::StatusOr<Runner> Runner::create(const Compiled& function, const SessionOptions& options) {
  return guarded([&]() -> absl::StatusOr<Runner> {
    if (!options.outputs.empty()) invalid("a batch computes all of its function's outputs");
    Session session = value_or_throw(Session::create(function.model, options));
    const std::int64_t chunk_bytes =
        session.device() == Device::kCuda
            ? kGpuChunkBytes
            : kCpuChunkBytes * find_target(Device::kCpu, options.threads).processors;
    Runner runner;
    runner.state_ = std::make_shared<State>(
        function, std::move(session), options.gpu_index,
        round_up(ceil_div(chunk_bytes, bytes_per_record(*function.codec)), 1024));
    return runner;
  });
}

absl::Status Runner::run(const void* records, std::size_t count, void* results) const {
  return guarded([&] {
    const Codec& codec = *state_->function.codec;
    const auto total = static_cast<std::int64_t>(count);
    ChunkMemory memory = state_->take_memory(std::min(total, state_->chunk_records));
    for (std::int64_t first = 0; first < total; first += state_->chunk_records) {
      const std::int64_t size = std::min(state_->chunk_records, total - first);
      const auto [inputs, outputs] = memory.tensors(codec, size);
      codec.encode(records, first, size, inputs);
      if (absl::Status status = state_->session.run(inputs, outputs); !status.ok()) return status;
      codec.decode(outputs, first, size, results);
    }
    state_->return_memory(std::move(memory));
    return absl::OkStatus();
  });
}

absl::StatusOr<Tensors> Runner::encode(const void* records, std::size_t count) const {
  return guarded([&]() -> absl::StatusOr<Tensors> {
    const Codec& codec = *state_->function.codec;
    Tensors inputs = allocate_fields(codec.inputs(), static_cast<std::int64_t>(count));
    codec.encode(records, 0, static_cast<std::int64_t>(count), inputs);
    return inputs;
  });
}

absl::Status Runner::decode(const Tensors& outputs, std::size_t count, void* results) const {
  return guarded([&] {
    const Codec& codec = *state_->function.codec;
    const auto rows = static_cast<std::int64_t>(count);
    Tensors on_host;
    for (const Field& field : codec.outputs()) {
      const Type expected = {field.type, {rows, field.width()}};
      const auto found = outputs.find(field.name);
      if (found == outputs.end() || type_of(found->second) != expected) {
        invalid("expected an output '", field.name, "' of type ", expected.to_string());
      }
      const Tensor& tensor = found->second;
      on_host[field.name] =
          tensor.device() == Device::kCpu ? tensor : copy_of(tensor, Device::kCpu);
    }
    codec.decode(on_host, 0, rows, results);
    return absl::OkStatus();
  });
}

absl::StatusOr<std::int64_t> Runner::verify(std::int64_t count, std::uint64_t seed) const {
  return guarded([&]() -> absl::StatusOr<std::int64_t> {
    return compare_with_function(state_->function, state_->session, count, seed);
  });
}

const Session& Runner::session() const { return state_->session; }

}  // namespace fuseline::records::detail
