// Finds, for the inputs of a call, a compiled graph that is right for them.
//
// Most models import once, for all sizes. One whose structure depends on a size or on a small
// input is imported again with those facts, and one that passes the memory limit is optimised
// again to need less. Each result is a Variant.
#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "backends/lru_cache.h"
#include "runtime/graph_source.h"
#include "runtime/staged_executable.h"

namespace fuseline {

// Every call reads a decisive input on the host, and every new value costs a compilation.
constexpr std::int64_t kMostDecisiveBytes = 64 << 10;

struct Variant : CompiledGraph {
  InputFacts facts;  // What it was imported with.
  // The executable, if the graph computes sizes.
  const StagedExecutable* stages = nullptr;

  // Whether a call must run some of the graph to learn all of its sizes.
  [[nodiscard]] bool waits_for_sizes() const { return stages != nullptr && stages->waits(); }
};

// All that follows from the shapes of a call's inputs, and from the data of the decisive ones. If
// the variant waits for sizes, it lacks those and the shapes of the outputs until they are known.
struct Binding {
  std::shared_ptr<const Variant> variant;
  Sizes sizes;
  std::vector<Extents> output_shapes;  // In the graph's order.

  // All of `sizes` are known.
  static Binding complete(std::shared_ptr<const Variant> variant, Sizes sizes);
};

// Not thread-safe, but for `source` and `options`.
class Specializer {
 public:
  // Compiles the graph for all sizes, if the model has one.
  Specializer(GraphSource source, EngineOptions options);

  // `inputs` are in the model's order and have its element types. Throws if their shapes do not
  // suit the model, or the workspace cannot be brought under the limit. Null if it needs the data
  // of an input that is not on the host, which `decisive_inputs` then lists. A `limit` other than 0
  // takes the place of the options' memory limit.
  std::shared_ptr<const Binding> bind(std::span<const Tensor> inputs, std::int64_t limit = 0,
                                      const SizeFacts& sizes = {});

  // The variant for all sizes, or null if the model has none.
  std::shared_ptr<const Variant> general_variant();

  // The positions of the inputs whose data has been found to decide the graph. It only grows.
  [[nodiscard]] const std::set<std::size_t>& decisive_inputs() const { return decisive_; }
  // How often the cache has dropped variants.
  [[nodiscard]] std::int64_t evictions() const { return evictions_; }
  [[nodiscard]] const GraphSource& source() const { return source_; }
  [[nodiscard]] const EngineOptions& options() const { return options_; }

 private:
  std::shared_ptr<const Variant> compile(const InputFacts& facts, const Slicing& slicing) const;
  std::shared_ptr<const Variant> variant_for(const InputFacts& facts, const Slicing& slicing);
  Binding bind_within_limit(std::span<const Tensor> inputs, const InputFacts& facts,
                            std::int64_t limit);
  Binding bind_with_facts(std::span<const Tensor> inputs, InputFacts facts, const Slicing& slicing);
  bool note_decisive(const UnknownValues& need);

  const GraphSource source_;
  const EngineOptions options_;
  std::set<std::size_t> decisive_;
  // Null where the facts are too few, so that the import is not tried again.
  LruCache<std::shared_ptr<const Variant>> variants_;
  std::weak_ptr<const Variant> newest_;
  std::int64_t evictions_ = 0;
};

// Append a shape, or a host tensor's data, to the key of a cache.
void append_shape_key(std::string& key, const Extents& shape);
void append_data_key(std::string& key, const Tensor& tensor);

}  // namespace fuseline
