#include "fuseline/session.h"

#include <utility>

#include "backends/device.h"
#include "runtime/engine.h"

namespace fuseline {

class Session::State : public Engine {
 public:
  using Engine::Engine;
};

absl::StatusOr<Session> Session::create(const Model& model, const SessionOptions& options) {
  return guarded([&]() -> absl::StatusOr<Session> {
    const Target target = find_target(options.device, options.threads, options.gpu_index);
    return Session(std::make_unique<State>(source_of(model), engine_options(options, target)));
  });
}

Session::Session(std::unique_ptr<State> state) : state_(std::move(state)) {}
Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

absl::StatusOr<Tensors> Session::run(const Tensors& inputs) const {
  return guarded([&]() -> absl::StatusOr<Tensors> { return state_->run(inputs); });
}

absl::Status Session::run(const Tensors& inputs, const Tensors& outputs, Stream stream) const {
  return guarded([&] {
    state_->run(inputs, outputs, stream);
    return absl::OkStatus();
  });
}

absl::Status Session::wait(Stream stream) const {
  return guarded([&] {
    state_->wait(stream);
    return absl::OkStatus();
  });
}

Device Session::device() const { return state_->device(); }

}  // namespace fuseline
