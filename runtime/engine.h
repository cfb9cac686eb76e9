#pragma once

#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "graph/fork.h"
#include "runtime/specializer.h"

namespace fuseline {

EngineOptions engine_options(const SessionOptions& options, const Target& target);

// What Session is made of. The tools and the conformance harness use it directly, to reach other
// targets, the reference back end and the plan. Errors are exceptions. It is thread-safe.
//
// A call's inputs go one way. They are put in order, and the decisive ones are read. That picks a
// Binding, from the cache or from the Specializer, which sees no device. Its Executable runs them.
class Engine {
 public:
  Engine(GraphSource source, EngineOptions options);

  // These two have the contracts of Session::run.
  Tensors run(const Tensors& inputs);
  void run(const Tensors& inputs, const Tensors& outputs, Stream stream = {});
  // And this that of Session::wait.
  void wait(Stream stream) const;

  // What a call with these inputs would run. Only the data of decisive inputs is read, after the
  // work on `stream`.
  std::shared_ptr<const Binding> bind(const Tensors& inputs, Stream stream = {});

  // Where calls run.
  [[nodiscard]] Device device() const { return device_.type; }

 private:
  // The inputs in the order of the graph that is right for them.
  struct BoundCall {
    std::vector<Tensor> inputs;
    std::shared_ptr<const Binding> binding;
  };

  // Calls `attempt` with a BoundCall, and with one that needs less each time the device has no
  // room.
  template <class Attempt>
  auto within_memory(const Tensors& inputs, Stream stream, const Attempt& attempt);
  // A `limit` on the workspace other than 0 also holds for later calls with the same shapes.
  BoundCall bind_call(const Tensors& inputs, Stream stream, std::int64_t limit = 0);
  // The engine for calls that give these optional inputs.
  std::shared_ptr<Engine> engine_feeding(const std::vector<std::string>& names);
  [[nodiscard]] std::vector<Tensor> ordered_inputs(const Tensors& inputs) const;
  std::shared_ptr<const Binding> binding_for(std::span<const Tensor> inputs, Stream stream,
                                             std::int64_t limit);
  std::shared_ptr<const Binding> bind_anew(std::span<const Tensor> inputs, std::int64_t limit);
  void execute(const Binding& binding, std::span<const Tensor> inputs,
               std::span<const Tensor> outputs, std::optional<Stream> stream);

  const DeviceId device_;

  // Held while importing and compiling, which calls with known inputs never wait for.
  ForkSafeMutex specializer_mutex_;
  Specializer specializer_;

  ForkSafeMutex cache_mutex_;  // Guards the rest. Taken after `specializer_mutex_`.
  std::shared_ptr<const std::set<std::size_t>> decisive_;
  LruCache<std::shared_ptr<const Binding>> bindings_;
  LruCache<std::shared_ptr<Engine>> feeding_engines_;
};

}  // namespace fuseline
