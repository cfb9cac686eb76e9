#include "runtime/engine.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "backends/device.h"

namespace fuseline {
namespace {

constexpr std::size_t kBindingCacheBytes = 4 << 20;
constexpr std::size_t kCachedFeedingEngines = 4;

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

std::string binding_key(std::span<const Tensor> inputs, const std::set<std::size_t>& decisive,
                        const SizeFacts& facts) {
  std::string key;
  key.reserve(inputs.size() * 48);
  for (const Tensor& input : inputs) append_shape_key(key, input.shape());
  for (const std::size_t i : decisive) {
    element_count(inputs[i].shape());
    append_data_key(key, inputs[i]);
  }
  if (!facts.entries().empty()) key += facts.to_string();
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

}  // namespace

EngineOptions engine_options(const SessionOptions& options, const Target& target) {
  const PassOptions passes = {
      .target = target, .precision = options.precision, .fusion = options.fusion};
  return {.backend = {.passes = passes,
                      .memory_limit = options.memory_limit,
                      .random_keys = std::make_shared<RandomKeys>(options.seed)},
          .outputs = options.outputs};
}

Engine::Engine(GraphSource source, EngineOptions options)
    : device_(options.device()),
      specializer_(std::move(source), std::move(options)),
      decisive_(std::make_shared<std::set<std::size_t>>(specializer_.decisive_inputs())),
      bindings_(kBindingCacheBytes),
      feeding_engines_(kCachedFeedingEngines) {}

void Engine::run_within_memory(const Tensors& inputs, OutputsOfCall outputs_of,
                               std::optional<Stream> stream) {
  BoundCall call = bind_call(inputs, stream);
  while (true) {
    try {
      const std::vector<Tensor> outputs = outputs_of(call);
      run_call(*call.binding->variant->executable, device_.type,
               {.sizes = call.binding->sizes,
                .inputs = call.inputs,
                .outputs = outputs,
                .stream = stream,
                .random_key = call.random_key});
      return;
    } catch (const NoWorkspace& shortage) {
      const Binding& binding = *call.binding;
      if (binding.variant->waits_for_sizes()) throw;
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
  Tensors named;
  const auto allocate = [&](const BoundCall& call) {
    const Graph& graph = *call.binding->variant->graph;
    const DeviceId home = {call.has_gpu_input ? Device::kCuda : Device::kCpu, device_.index};
    std::vector<Tensor> outputs;
    outputs.reserve(graph.outputs().size());
    named.clear();
    for (std::size_t i = 0; i < graph.outputs().size(); ++i) {
      outputs.push_back(
          allocate_tensor(graph.outputs()[i]->element(), call.binding->output_shapes[i], home));
      named.emplace(graph.output_names()[i], outputs.back());
    }
    return outputs;
  };
  run_within_memory(inputs, allocate, std::nullopt);
  return named;
}

void Engine::run(const Tensors& inputs, const Tensors& outputs, Stream stream) {
  run_within_memory(
      inputs, [&](const BoundCall& call) { return ordered_outputs(outputs, *call.binding); },
      stream);
}

void Engine::run_into_new(const Tensors& inputs,
                          absl::FunctionRef<Tensors(const Binding&)> allocate, Stream stream) {
  const auto ordered = [&](const BoundCall& call) {
    return ordered_outputs(allocate(*call.binding), *call.binding);
  };
  run_within_memory(inputs, ordered, stream);
}

void Engine::wait(Stream stream) const {
  synchronize(device_, stream);
  specializer_.options().backend.deferred_error->report();
}

std::shared_ptr<const Binding> Engine::bind(const Tensors& inputs, Stream stream) {
  return bind_call(inputs, stream).binding;
}

Engine::BoundCall Engine::bind_call(const Tensors& inputs, std::optional<Stream> stream,
                                    std::int64_t limit) {
  if (inputs.size() > specializer_.source().inputs.size()) {
    const std::vector<std::string> fed = fed_optional_inputs(specializer_.source(), inputs);
    if (!fed.empty()) return engine_feeding(fed)->bind_call(inputs, stream, limit);
  }
  BoundCall call = {.inputs = ordered_inputs(inputs)};
  call.has_gpu_input = std::ranges::any_of(call.inputs, is_on_gpu);
  std::unique_lock lock(cache_mutex_);
  SizeFacts facts = latest_facts_;
  lock.unlock();
  if (!facts.entries().empty()) {
    try {
      if (try_to_bind(call, facts, stream, limit)) return call;
    } catch (const Error& error) {
      // The fault may be that of the facts. If it is not, it comes again below.
      if (error.code() == absl::StatusCode::kInternal) throw;
    }
    facts = {};
  }
  // Each round learns more, unless two graphs round differently and so disagree on a size.
  constexpr std::size_t kSpareRounds = 8;
  for (std::size_t round = 0; !try_to_bind(call, facts, stream, limit); ++round) {
    if (round < 2 * facts.entries().size() + kSpareRounds) continue;
    invalid("the data gives other sizes each time that they are computed: ", facts.to_string());
  }
  if (call.binding->variant->stages != nullptr) {
    lock.lock();
    latest_facts_ = std::move(facts);
  }
  return call;
}

bool Engine::try_to_bind(BoundCall& call, SizeFacts& facts, std::optional<Stream> stream,
                         std::int64_t limit) {
  call.inputs.resize(specializer_.source().inputs.size());
  call.binding = binding_for(call.inputs, facts, stream.value_or(Stream()), limit);
  const std::shared_ptr<const Variant> variant = call.binding->variant;
  call.inputs.insert(call.inputs.end(), variant->weights.begin(), variant->weights.end());
  if (!variant->waits_for_sizes()) return true;
  // A call that starts again must draw the same numbers, or its sizes would never settle.
  if (!call.random_key && !specializer_.options().reference) {
    call.random_key = specializer_.options().backend.random_keys->next();
  }
  StagedExecutable::Progress progress = {call.inputs, call.binding->sizes, stream, call.random_key};
  if (!variant->stages->run_until_sizes_are_known(progress, facts)) return false;
  call.inputs = std::move(progress.slots);
  call.binding =
      std::make_shared<const Binding>(Binding::complete(variant, std::move(progress.sizes)));
  return true;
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
std::shared_ptr<const Binding> Engine::binding_for(std::span<const Tensor> inputs,
                                                   const SizeFacts& facts, Stream stream,
                                                   std::int64_t limit) {
  while (true) {
    std::unique_lock lock(cache_mutex_);
    const auto decisive = decisive_;
    lock.unlock();  // Reading a decisive input may wait for the stream.
    const std::vector<Tensor> read = with_decisive_on_host(inputs, *decisive, stream);
    const std::span<const Tensor> readable = read.empty() ? inputs : read;
    const std::string key = binding_key(readable, *decisive, facts);
    lock.lock();
    if (const auto* cached = bindings_.find(key);
        cached != nullptr && decisive == decisive_ && limit == 0) {
      return *cached;
    }
    lock.unlock();
    if (auto binding = bind_anew(readable, facts, limit)) return binding;
  }
}

std::shared_ptr<const Binding> Engine::bind_anew(std::span<const Tensor> inputs,
                                                 const SizeFacts& facts, std::int64_t limit) {
  const std::scoped_lock specializer_lock(specializer_mutex_);
  const std::int64_t evictions = specializer_.evictions();
  std::shared_ptr<const Binding> binding = specializer_.bind(inputs, limit, facts);
  const std::set<std::size_t>& decisive = specializer_.decisive_inputs();

  const std::scoped_lock cache_lock(cache_mutex_);
  // Old keys say too little once another input is decisive, and old bindings keep a dropped
  // variant alive.
  if (decisive != *decisive_ || specializer_.evictions() != evictions) {
    decisive_ = std::make_shared<std::set<std::size_t>>(decisive);
    bindings_.clear();
  }
  if (binding == nullptr) return nullptr;
  std::string key = binding_key(inputs, decisive, facts);
  const std::size_t bytes = entry_bytes(key, *binding);
  if (bindings_.find(key) != nullptr) bindings_.erase(key);
  bindings_.insert(std::move(key), binding, bytes);
  return binding;
}

}  // namespace fuseline
