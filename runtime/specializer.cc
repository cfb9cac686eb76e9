#include "runtime/specializer.h"

#include <malloc.h>

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "absl/strings/str_join.h"
#include "backends/device.h"
#include "ops/source.h"

namespace fuseline {
namespace {

// Each variant counts for a share of the cache within these bounds. A few always fit, as a caller
// that goes back and forth between them would otherwise compile in every call.
constexpr std::int64_t kVariantCacheBytes = 128 << 20;
constexpr std::int64_t kFewestVariants = 4;
constexpr std::int64_t kMostVariants = 32;

void keep_wanted_outputs(Graph& graph, const std::vector<std::string>& wanted) {
  if (wanted.empty() || graph.outputs().empty()) return;
  const std::vector<std::string>& names = graph.output_names();
  std::set<int> positions;
  for (const std::string& name : wanted) {
    const auto found = std::ranges::find(names, name);
    if (found == names.end()) {
      invalid("the model has no output '", name, "'; it gives '", absl::StrJoin(names, "', '"),
              "'");
    }
    positions.insert(static_cast<int>(found - names.begin()));
  }
  graph.keep_outputs(std::vector(positions.begin(), positions.end()));
  graph.tidy();
}

// The values of the graph's symbols, if the inputs have its types and meet its assumptions.
std::optional<Sizes> sizes_if_covered(const Variant& variant, std::span<const Tensor> inputs) {
  const Graph& graph = *variant.graph;
  Sizes sizes;
  try {
    const std::vector<DeclaredInput> types = inputs_of(graph);
    for (std::size_t i = 0; i < inputs.size(); ++i) bind_shape(types[i], inputs[i].shape(), sizes);
    if (variant.stages != nullptr) {
      return variant.stages->bind(sizes) ? std::optional(sizes) : std::nullopt;
    }
    for (const Dim& size : graph.assumptions()) {
      if (size.evaluate(sizes) < 0) return std::nullopt;
    }
  } catch (const Error&) {
    return std::nullopt;  // Importing with these shapes gives the better message.
  }
  return sizes;
}

// Throws if `inputs` give several values to one named size.
void require_one_size_a_name(std::span<const DeclaredInput> declared,
                             std::span<const Tensor> inputs) {
  Sizes sizes;
  for (std::size_t i = 0; i < inputs.size(); ++i) bind_shape(declared[i], inputs[i].shape(), sizes);
}

bool names_several_sizes(std::span<const DeclaredInput> declared, std::span<const Tensor> inputs) {
  try {
    require_one_size_a_name(declared, inputs);
  } catch (const Error&) {
    return true;
  }
  return false;
}

// Whether axes differ that have one name in the model, and that the ops of `graph` match too. That
// is the caller's mistake, even where one of them is 1 and could be broadcast.
bool breaks_matched_name(std::span<const DeclaredInput> declared, const Graph& graph,
                         std::span<const Tensor> inputs) {
  std::map<std::pair<std::string, std::string>, std::int64_t> extents;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const std::optional<Shape>& named = declared[i].shape;
    for (std::size_t axis = 0; named && axis < named->size(); ++axis) {
      const std::pair key((*named)[axis].to_string(), graph.inputs()[i]->shape()[axis].to_string());
      const std::int64_t extent = inputs[i].shape()[axis];
      if (extents.try_emplace(key, extent).first->second != extent) return true;
    }
  }
  return false;
}

std::string describe_known_shapes(const InputFacts& facts) {
  return absl::StrJoin(facts.shapes, ", ", [](std::string* text, const auto& entry) {
    absl::StrAppend(text, "'", entry.first, "' ", to_string(entry.second));
  });
}

// Adds the data of the constants in `graph` to `seen`, and returns about how many bytes its nodes,
// their lowerings and the constants that were not yet there take.
std::int64_t bytes_added_by(const Graph& graph, std::set<const void*>& seen) {
  constexpr std::int64_t kBytesPerNode = 1024;
  std::int64_t bytes = kBytesPerNode * std::ssize(graph.nodes());
  for (const Node* node : graph.nodes()) {
    const auto* constant = node->as<Constant>();
    if (constant != nullptr && seen.insert(constant->value.data()).second) {
      bytes += constant->value.size_bytes();
    }
    for (const Graph* region : node->op().regions()) bytes += bytes_added_by(*region, seen);
  }
  return bytes;
}

// Weights that `variant` shares with the one before it cost nothing. Nor does the first variant.
std::size_t cache_cost(const Variant* variant, const Variant* before) {
  std::int64_t bytes = 0;
  if (variant != nullptr && before != nullptr) {
    std::set<const void*> seen;
    bytes_added_by(*before->graph, seen);
    bytes = bytes_added_by(*variant->graph, seen);
  }
  return std::clamp(bytes, kVariantCacheBytes / kMostVariants,
                    kVariantCacheBytes / kFewestVariants);
}

Binding binding_of(std::shared_ptr<const Variant> variant, Sizes sizes) {
  if (variant->waits_for_sizes()) return {std::move(variant), std::move(sizes), {}};
  return Binding::complete(std::move(variant), std::move(sizes));
}

}  // namespace

Binding Binding::complete(std::shared_ptr<const Variant> variant, Sizes sizes) {
  Binding binding = {std::move(variant), std::move(sizes), {}};
  for (const Value* output : binding.variant->graph->outputs()) {
    binding.output_shapes.push_back(evaluate(output->shape(), binding.sizes));
  }
  return binding;
}

void append_shape_key(std::string& key, const Extents& shape) {
  const std::size_t rank = shape.size();
  key.append(reinterpret_cast<const char*>(&rank), sizeof rank);
  key.append(reinterpret_cast<const char*>(shape.data()), rank * sizeof(std::int64_t));
}

void append_data_key(std::string& key, const Tensor& tensor) {
  key.append(static_cast<const char*>(tensor.data()), tensor.size_bytes());
}

Specializer::Specializer(GraphSource source, EngineOptions options)
    : source_(std::move(source)), options_(std::move(options)), variants_(kVariantCacheBytes) {
  if (options_.backend.memory_limit < 0) {
    invalid("the memory limit must be 0 or more, not ", options_.backend.memory_limit);
  }
  general_variant();
}

std::shared_ptr<const Variant> Specializer::general_variant() {
  try {
    return variant_for({}, options_.backend.passes.slicing);
  } catch (const UnknownValues& need) {
    note_decisive(need);
    return nullptr;
  }
}

std::shared_ptr<const Binding> Specializer::bind(std::span<const Tensor> inputs, std::int64_t limit,
                                                 const SizeFacts& sizes) {
  if (limit == 0) limit = options_.backend.memory_limit;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    require_fixed_sizes(source_.inputs[i], inputs[i].shape());
    element_count(inputs[i].shape());
  }
  while (true) {
    InputFacts facts = {.size_names_differ = names_several_sizes(source_.inputs, inputs),
                        .sizes = sizes};
    for (const std::size_t i : decisive_) {
      const std::string& name = source_.inputs[i].name;
      if (inputs[i].size_bytes() > kMostDecisiveBytes) {
        unsupported("the model's structure depends on the data of input '", name, "', which takes ",
                    inputs[i].size_bytes(), " bytes; the limit is ", kMostDecisiveBytes);
      }
      if (inputs[i].device() != Device::kCpu) return nullptr;
      facts.values[name] = copy_of(inputs[i], Device::kCpu);
    }
    try {
      return std::make_shared<const Binding>(bind_within_limit(inputs, facts, limit));
    } catch (const UnknownValues& need) {
      if (!note_decisive(need)) throw;
    }
  }
}

Binding Specializer::bind_within_limit(std::span<const Tensor> inputs, const InputFacts& facts,
                                       std::int64_t limit) {
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  for (std::optional slicing = options_.backend.passes.slicing;;) {
    Binding binding = bind_with_facts(inputs, facts, *slicing);
    if (limit == 0 || binding.variant->waits_for_sizes()) return binding;
    const std::int64_t needed =
        binding.variant->executable->describe(binding.sizes).workspace_bytes;
    if (needed <= limit) return binding;
    least = std::min(least, needed);
    slicing = slicing->finer(binding.sizes);
    if (!slicing || !options_.backend.passes.fusion) {
      exhausted("these inputs need a workspace of ", least, " bytes, but the memory limit is ",
                limit, " bytes");
    }
  }
}

std::shared_ptr<const Variant> Specializer::compile(const InputFacts& facts,
                                                    const Slicing& slicing) const {
  EngineOptions options = options_;
  options.backend.passes.slicing = slicing;
  Graph graph = source_.import(facts);
  keep_wanted_outputs(graph, options_.outputs);
  if (graph.computed_sizes().empty()) {
    return std::make_shared<const Variant>(
        Variant{compile_graph(std::move(graph), options), facts});
  }
  CompiledGraph compiled = StagedExecutable::compile(graph, options);
  const auto* stages = dynamic_cast<const StagedExecutable*>(compiled.executable.get());
  return std::make_shared<const Variant>(Variant{std::move(compiled), facts, stages});
}

std::shared_ptr<const Variant> Specializer::variant_for(const InputFacts& facts,
                                                        const Slicing& slicing) {
  std::string key = absl::StrCat(slicing.key(), facts.size_names_differ, ",", facts.shapes.size(),
                                 ",", facts.values.size(), ",", facts.sizes.to_string(), ",");
  for (const auto& [name, shape] : facts.shapes) append_shape_key(key, shape);
  for (const auto& [name, tensor] : facts.values) {
    append_shape_key(key, tensor.shape());
    append_data_key(key, tensor);
  }
  if (const auto* cached = variants_.find(key)) return *cached;
  std::shared_ptr<const Variant> variant;
  try {
    variant = compile(facts, slicing);
  } catch (const UnknownSize&) {
    if (facts.shapes.size() == source_.inputs.size()) throw;
  }
  const std::size_t cost = cache_cost(variant.get(), newest_.lock().get());
  if (variants_.insert(std::move(key), variant, cost)) ++evictions_;
  if (variant == nullptr) return nullptr;
  // It has made copies of weights only to find them held already, and malloc would keep the holes.
  if (!std::exchange(newest_, variant).expired()) malloc_trim(0);
  return variant;
}

Binding Specializer::bind_with_facts(std::span<const Tensor> inputs, InputFacts facts,
                                     const Slicing& slicing) {
  if (std::shared_ptr<const Variant> general = variant_for(facts, slicing)) {
    if (std::optional<Sizes> sizes = sizes_if_covered(*general, inputs)) {
      return binding_of(std::move(general), *std::move(sizes));
    }
    if (breaks_matched_name(source_.inputs, *general->graph, inputs)) {
      require_one_size_a_name(source_.inputs, inputs);
    }
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    facts.shapes[source_.inputs[i].name] = inputs[i].shape();
  }
  try {
    std::shared_ptr<const Variant> special = variant_for(facts, slicing);
    std::optional<Sizes> sizes = sizes_if_covered(*special, inputs);
    if (!sizes) invalid("the model does not work for these sizes");
    return binding_of(std::move(special), *std::move(sizes));
  } catch (const UnknownValues&) {
    throw;
  } catch (const Error& error) {
    throw Error(error.code(),
                absl::StrCat("with inputs ", describe_known_shapes(facts), ": ", error.what()));
  }
}

bool Specializer::note_decisive(const UnknownValues& need) {
  const std::size_t before = decisive_.size();
  for (const std::string& name : need.inputs) {
    decisive_.insert(&input_named(source_, name) - source_.inputs.data());
  }
  return decisive_.size() > before;
}

}  // namespace fuseline
