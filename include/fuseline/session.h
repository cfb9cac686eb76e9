#pragma once

#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "fuseline/model.h"
#include "fuseline/options.h"
#include "fuseline/stream.h"
#include "fuseline/tensor.h"

namespace fuseline {

/// A model, fused and compiled for one device. `run` may be called from several threads at once.
class Session {
 public:
  static absl::StatusOr<Session> create(const Model& model, const SessionOptions& options = {});

  Session(Session&&) noexcept;
  Session& operator=(Session&&) noexcept;
  ~Session();

  /// Runs the model and waits for it. The outputs are new tensors: on the GPU if any input is
  /// there, and otherwise on the host.
  [[nodiscard]] absl::StatusOr<Tensors> run(const Tensors& inputs) const;

  /// Runs the model into the caller's buffers, which must have the outputs' types and shapes. An
  /// output may be the buffer of an input, as when a state is updated in place. With every tensor
  /// on the GPU, the call only enqueues work on `stream`, and may be part of a stream capture.
  /// With any on the host, it returns once the work is complete.
  [[nodiscard]] absl::Status run(const Tensors& inputs, const Tensors& outputs,
                                 Stream stream = {}) const;

  /// Waits for the work on `stream`. Bad data in a call that only enqueued, such as an index out
  /// of range, poisons its outputs; this reports the error, unless a later `run` already has.
  [[nodiscard]] absl::Status wait(Stream stream = {}) const;

  /// Where the session runs.
  [[nodiscard]] Device device() const;

 private:
  class State;
  explicit Session(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace fuseline
