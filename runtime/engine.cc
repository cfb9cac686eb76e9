#include "runtime/engine.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "backends/device.h"

namespace fuseline {
namespace {

constexpr std::size_t kBindingCacheBytes = 4 << 20;
constexpr std::size_t kCachedFeedingEngines = 4;

bool is_on_gpu(const Tensor& tensor) { return tensor.device() == Device::kCuda; }

void require_data(const Tensor& tensor, const char* role, const std::string& name) {
  if (tensor.data() == nullptr && tensor.size() != 0) invalid(role, " '", name, "' has null data");
}

bool buffers_overlap(const Tensor& a, const Tensor& b) {
  const auto begin = [](const Tensor& t) { return reinterpret_cast<std::uintptr_t>(t.data()); };
  const auto end = [&](const Tensor& t) { return begin(t) + t.size_bytes(); };
  return a.device() == b.device() && std::max(begin(a), begin(b)) < std::min(end(a), end(b));
}

// `inputs`, with the decisive ones on the host. Empty if they are there already.
std::vector<Tensor> with_decisive_on_host(std::span<const Tensor> inputs,
                                          const std::set<std::size_t>& decisive, Stream stream) {
  std::vector<Tensor> read;
  for (const std::size_t i : decisive) {
    if (!is_on_gpu(inputs[i])) continue;
    if (read.empty()) read.assign(inputs.begin(), inputs.end());
    read[i] = copy_of(inputs[i], Device::kCpu, stream);
  }
  return read;
}

std::string binding_key(std::span<const Tensor> inputs, const std::set<std::size_t>& decisive) {
  std::string key;
  key.reserve(inputs.size() * 48);
  for (const Tensor& input : inputs) append_shape_key(key, input.shape());
  for (const std::size_t i : decisive) {
    element_count(inputs[i].shape());
    append_data_key(key, inputs[i]);
  }
  return key;
}

// About what an entry of the cache takes.
std::size_t entry_bytes(const std::string& key, const Binding& binding) {
  constexpr std::size_t kBytesPerPart = 96;
  return key.capacity() + kBytesPerPart * (4 + binding.sizes.size() + binding.output_shapes.size());
}

std::vector<Tensor> ordered_outputs(const Tensors& outputs, const Binding& binding) {
  const Graph& graph = *binding.variant->graph;
  const std::vector<std::string>& names = graph.output_names();
  const auto expected = [&](std::size_t i) {
    return name_of(graph.outputs()[i]->element()) + to_string(binding.output_shapes[i]);
  };
  for (const auto& [name, tensor] : outputs) {
    if (std::ranges::find(names, name) != names.end()) continue;
    invalid("the session has no output '", name, "'; it gives '", absl::StrJoin(names, "', '"),
            "'");
  }
  std::vector<Tensor> ordered;
  ordered.reserve(names.size());
  for (std::size_t i = 0; i < names.size(); ++i) {
    const auto found = outputs.find(names[i]);
    if (found == outputs.end()) invalid("output '", names[i], "' needs a buffer of ", expected(i));
    const Tensor& buffer = found->second;
    if (buffer.type() != graph.outputs()[i]->element() ||
        buffer.shape() != binding.output_shapes[i]) {
      invalid("the buffer of output '", names[i], "' is ", type_of(buffer).to_string(),
              ", but these inputs give ", expected(i));
    }
    require_data(buffer, "output", names[i]);
    for (std::size_t j = 0; j < i; ++j) {
      if (names[i] != names[j] && buffers_overlap(buffer, ordered[j])) {
        invalid("the buffers of outputs '", names[j], "' and '", names[i], "' overlap");
      }
    }
    ordered.push_back(buffer);
  }
  return ordered;
}

// Serves a call that has tensors on the GPU with an executable that takes them only on the host.
void run_through_host(Executable& executable, const Call& call) {
  const Stream stream = call.stream.value_or(Stream());
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  for (const Tensor& input : call.inputs) {
    inputs.push_back(is_on_gpu(input) ? copy_of(input, Device::kCpu, stream) : input);
  }
  for (const Tensor& output : call.outputs) {
    outputs.push_back(allocate_tensor(output.type(), output.shape(), Device::kCpu));
  }
  executable.run({call.sizes, inputs, outputs, std::nullopt});
  for (std::size_t i = 0; i < outputs.size(); ++i) copy_tensor(outputs[i], call.outputs[i], stream);
}

}  // namespace

EngineOptions engine_options(const SessionOptions& options, const Target& target) {
  const PassOptions passes = {
      .target = target, .precision = options.precision, .fusion = options.fusion};
  return {.backend = {.passes = passes, .memory_limit = options.memory_limit},
          .outputs = options.outputs};
}

Engine::Engine(GraphSource source, EngineOptions options)
    : device_(options.reference ? DeviceId() : options.backend.passes.target.id()),
      specializer_(std::move(source), std::move(options)),
      decisive_(std::make_shared<std::set<std::size_t>>(specializer_.decisive_inputs())),
      bindings_(kBindingCacheBytes),
      feeding_engines_(kCachedFeedingEngines) {}

template <class Attempt>
auto Engine::within_memory(const Tensors& inputs, Stream stream, const Attempt& attempt) {
  BoundCall call = bind_call(inputs, stream);
  while (true) {
    try {
      return attempt(call.inputs, *call.binding);
    } catch (const NoWorkspace& shortage) {
      const Binding& binding = *call.binding;
      const std::int64_t needed =
          binding.variant->executable->describe(binding.sizes).workspace_bytes;
      if (needed <= 1) throw;
      try {
        call = bind_call(inputs, stream, needed - 1);
      } catch (const Error& error) {
        if (error.code() != absl::StatusCode::kResourceExhausted) throw;
        throw NoWorkspace(shortage);
      }
    }
  }
}

Tensors Engine::run(const Tensors& inputs) {
  return within_memory(inputs, {}, [&](std::span<const Tensor> ordered, const Binding& binding) {
    const Graph& graph = *binding.variant->graph;
    const DeviceId home = {std::ranges::any_of(ordered, is_on_gpu) ? Device::kCuda : Device::kCpu,
                           device_.index};
    std::vector<Tensor> outputs;
    outputs.reserve(graph.outputs().size());
    for (std::size_t i = 0; i < graph.outputs().size(); ++i) {
      outputs.push_back(
          allocate_tensor(graph.outputs()[i]->element(), binding.output_shapes[i], home));
    }
    execute(binding, ordered, outputs, std::nullopt);
    Tensors named;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      named.emplace(graph.output_names()[i], std::move(outputs[i]));
    }
    return named;
  });
}

void Engine::run(const Tensors& inputs, const Tensors& outputs, Stream stream) {
  within_memory(inputs, stream, [&](std::span<const Tensor> ordered, const Binding& binding) {
    execute(binding, ordered, ordered_outputs(outputs, binding), stream);
  });
}

void Engine::wait(Stream stream) const {
  synchronize(device_, stream);
  specializer_.options().backend.deferred_error->report();
}

std::shared_ptr<const Binding> Engine::bind(const Tensors& inputs, Stream stream) {
  return bind_call(inputs, stream).binding;
}

Engine::BoundCall Engine::bind_call(const Tensors& inputs, Stream stream, std::int64_t limit) {
  if (inputs.size() > specializer_.source().inputs.size()) {
    const std::vector<std::string> fed = fed_optional_inputs(specializer_.source(), inputs);
    if (!fed.empty()) return engine_feeding(fed)->bind_call(inputs, stream, limit);
  }
  BoundCall call = {.inputs = ordered_inputs(inputs)};
  call.binding = binding_for(call.inputs, stream, limit);
  const std::vector<Tensor>& weights = call.binding->variant->weights;
  call.inputs.insert(call.inputs.end(), weights.begin(), weights.end());
  return call;
}

std::shared_ptr<Engine> Engine::engine_feeding(const std::vector<std::string>& names) {
  std::string key;
  for (const std::string& name : names) absl::StrAppend(&key, name.size(), ":", name);
  std::unique_lock lock(cache_mutex_);
  if (const auto* cached = feeding_engines_.find(key)) return *cached;
  lock.unlock();
  auto engine =
      std::make_shared<Engine>(specializer_.source().feeding(names), specializer_.options());
  lock.lock();
  if (feeding_engines_.find(key) == nullptr) feeding_engines_.insert(std::move(key), engine);
  return engine;
}

std::vector<Tensor> Engine::ordered_inputs(const Tensors& inputs) const {
  const std::vector<DeclaredInput>& declared = specializer_.source().inputs;
  const auto require_known_names = [&] {
    for (const auto& [name, tensor] : inputs) input_named(specializer_.source(), name);
  };
  if (inputs.size() != declared.size()) require_known_names();
  std::vector<Tensor> ordered;
  ordered.reserve(declared.size());
  for (const DeclaredInput& input : declared) {
    const auto found = inputs.find(input.name);
    if (found == inputs.end()) {
      require_known_names();
      invalid("input '", input.name, "' is missing; the model expects ", describe_type(input));
    }
    if (found->second.type() != input.element) {
      invalid("input '", input.name, "' is ", name_of(found->second.type()),
              ", but the model expects ", describe_type(input));
    }
    require_data(found->second, "input", input.name);
    ordered.push_back(found->second);
  }
  return ordered;
}

// It goes round again only when another input has turned out to be decisive, and is on a GPU.
std::shared_ptr<const Binding> Engine::binding_for(std::span<const Tensor> inputs, Stream stream,
                                                   std::int64_t limit) {
  while (true) {
    std::unique_lock lock(cache_mutex_);
    const auto decisive = decisive_;
    lock.unlock();  // Reading a decisive input may wait for the stream.
    const std::vector<Tensor> read = with_decisive_on_host(inputs, *decisive, stream);
    const std::span<const Tensor> readable = read.empty() ? inputs : read;
    const std::string key = binding_key(readable, *decisive);
    lock.lock();
    if (const auto* cached = bindings_.find(key);
        cached != nullptr && decisive == decisive_ && limit == 0) {
      return *cached;
    }
    lock.unlock();
    if (auto binding = bind_anew(readable, limit)) return binding;
  }
}

std::shared_ptr<const Binding> Engine::bind_anew(std::span<const Tensor> inputs,
                                                 std::int64_t limit) {
  const std::scoped_lock specializer_lock(specializer_mutex_);
  const std::int64_t evictions = specializer_.evictions();
  std::shared_ptr<const Binding> binding = specializer_.bind(inputs, limit);
  const std::set<std::size_t>& decisive = specializer_.decisive_inputs();

  const std::scoped_lock cache_lock(cache_mutex_);
  // Old keys say too little once another input is decisive, and old bindings keep a dropped
  // variant alive.
  if (decisive != *decisive_ || specializer_.evictions() != evictions) {
    decisive_ = std::make_shared<std::set<std::size_t>>(decisive);
    bindings_.clear();
  }
  if (binding == nullptr) return nullptr;
  std::string key = binding_key(inputs, decisive);
  const std::size_t bytes = entry_bytes(key, *binding);
  if (bindings_.find(key) != nullptr) bindings_.erase(key);
  bindings_.insert(std::move(key), binding, bytes);
  return binding;
}

void Engine::execute(const Binding& binding, std::span<const Tensor> inputs,
                     std::span<const Tensor> outputs, std::optional<Stream> stream) {
  Executable& executable = *binding.variant->executable;
  const Call call = {binding.sizes, inputs, outputs, stream};
  if (device_.type == Device::kCpu &&
      (std::ranges::any_of(inputs, is_on_gpu) || std::ranges::any_of(outputs, is_on_gpu))) {
    run_through_host(executable, call);
    return;
  }
  executable.run(call);
}

}  // namespace fuseline
