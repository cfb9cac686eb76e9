#pragma once

#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "graph/fork.h"
#include "runtime/specializer.h"

namespace fuseline {

EngineOptions engine_options(const SessionOptions& options, const Target& target);

// What Session is made of. The tools and the conformance harness use it directly, to reach other
// targets, the reference back end and the plan. Errors are exceptions. It is thread-safe.
//
// A call's inputs go one way. They are put in order, and the decisive ones are read. That picks a
// Binding, from the cache or from the Specializer, which sees no device. Its Executable runs them.
// Where the data decides sizes, binding includes running the stages that compute those.
class Engine {
 public:
  Engine(GraphSource source, EngineOptions options);

  // These two have the contracts of Session::run.
  Tensors run(const Tensors& inputs);
  void run(const Tensors& inputs, const Tensors& outputs, Stream stream = {});
  // And this that of Session::wait.
  void wait(Stream stream) const;

  // Like `run`, into the buffers that `allocate` gives once the outputs' shapes are known. It is
  // called again if the call must be.
  void run_into_new(const Tensors& inputs, absl::FunctionRef<Tensors(const Binding&)> allocate,
                    Stream stream);

  // What a call with these inputs would run. It reads decisive inputs and computes the sizes that
  // the data decides, after the work on `stream`.
  std::shared_ptr<const Binding> bind(const Tensors& inputs, Stream stream = {});

  // Where calls run.
  [[nodiscard]] Device device() const { return device_.type; }

 private:
  // A call that has only its outputs left to write.
  struct BoundCall {
    std::vector<Tensor> inputs;  // As the binding's executable takes them.
    std::shared_ptr<const Binding> binding;
    bool has_gpu_input = false;
    std::optional<RandomKeys::Key> random_key;
  };
  using OutputsOfCall = absl::FunctionRef<std::vector<Tensor>(const BoundCall&)>;

  // Binds and runs the call, and again with a graph that needs less each time the device has no
  // room.
  void run_within_memory(const Tensors& inputs, OutputsOfCall outputs_of,
                         std::optional<Stream> stream);
  // A `limit` on the workspace other than 0 also holds for later calls with the same shapes.
  BoundCall bind_call(const Tensors& inputs, std::optional<Stream> stream, std::int64_t limit = 0);
  // With the graph for `facts`. False if that does not cover the sizes that the data gives, which
  // the facts then tell.
  bool try_to_bind(BoundCall& call, SizeFacts& facts, std::optional<Stream> stream,
                   std::int64_t limit);
  // The engine for calls that give these optional inputs.
  std::shared_ptr<Engine> engine_feeding(const std::vector<std::string>& names);
  [[nodiscard]] std::vector<Tensor> ordered_inputs(const Tensors& inputs) const;
  std::shared_ptr<const Binding> binding_for(std::span<const Tensor> inputs, const SizeFacts& facts,
                                             Stream stream, std::int64_t limit);
  std::shared_ptr<const Binding> bind_anew(std::span<const Tensor> inputs, const SizeFacts& facts,
                                           std::int64_t limit);

  const DeviceId device_;

  // Held while importing and compiling, which calls with known inputs never wait for.
  ForkSafeMutex specializer_mutex_;
  Specializer specializer_;

  ForkSafeMutex cache_mutex_;  // Guards the rest. Taken after `specializer_mutex_`.
  std::shared_ptr<const std::set<std::size_t>> decisive_;
  SizeFacts latest_facts_;  // What the latest call needed, which the next likely does too.
  LruCache<std::shared_ptr<const Binding>> bindings_;
  LruCache<std::shared_ptr<Engine>> feeding_engines_;
};

}  // namespace fuseline
