// A graph that computes sizes, as a sequence of compiled stages; see cut.h.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/compiled_graph.h"
#include "runtime/cut.h"
#include "runtime/value_pool.h"
#include "serialization/import/import.h"

namespace fuseline {

// A call goes in three steps: `bind`, `run_until_sizes_are_known`, and then `run`, which alone
// writes outputs. Thread-safe.
class StagedExecutable final : public Executable {
 public:
  // The executable is a StagedExecutable. The graph is its stages put together again, to be looked
  // at.
  static CompiledGraph compile(const Graph& graph, const EngineOptions& options);

  // Whether some size needs the call's data.
  [[nodiscard]] bool waits() const { return stages_.size() > 1; }

  // Adds the sizes that follow from those of the inputs. False if the graph does not cover them.
  bool bind(Sizes& sizes) const;

  // A call on its way through the stages.
  struct Progress {
    std::vector<Tensor> slots;  // The graph's inputs, and then what stages leave for later ones.
    Sizes sizes;
    std::optional<Stream> stream;
    std::optional<RandomKeys::Key> random_key;
  };

  // Runs all stages but the last, and waits for them; `run` then takes the slots as its inputs.
  // False if the graph does not cover the sizes that the data gives. `facts`, which the graph was
  // imported with, then has what a better one must know.
  bool run_until_sizes_are_known(Progress& progress, SizeFacts& facts) const;

  // The last stage. If earlier ones have left it values, it waits for it too.
  void run(const Call& call) override;

  // Of all stages, which need all sizes. The workspace is the largest one's.
  [[nodiscard]] PlanSummary describe(const Sizes& sizes) const override;

 private:
  struct Stage {
    CompiledGraph compiled;
    std::vector<int> inputs;  // These three as in GraphPart.
    std::vector<int> outputs;
    std::vector<std::string> sizes;
    std::vector<int> last_read;    // The slots that no later stage reads.
    std::vector<Dim> assumptions;  // Those that can be checked once it has run.
    std::size_t first_node = 0;    // In the whole graph.
  };

  StagedExecutable(Cut cut, const Graph& graph, const EngineOptions& options);
  void join_stages(const Graph& original);
  void assign_assumptions();
  [[nodiscard]] std::int64_t held_bytes(std::span<const Tensor> tensors) const;
  void run_stage(const Stage& stage, const Call& call) const;
  bool covers(const Stage& stage, const Sizes& sizes, SizeFacts& facts) const;
  void require_room(const Stage& stage, const Sizes& sizes, std::int64_t held) const;

  std::vector<GraphPart> formulas_;
  std::vector<Stage> stages_;
  std::vector<Dim> assumptions_;  // Those that need no stage.
  std::set<std::string> data_symbols_;
  std::shared_ptr<Graph> whole_ = std::make_shared<Graph>();
  std::vector<Tensor> weights_;
  int given_ = 0;  // The slots of inputs and weights, which come first.
  int slots_ = 0;
  DeviceId device_;
  std::int64_t memory_limit_;
  std::shared_ptr<DeferredError> deferred_error_;
  std::shared_ptr<ValuePool> pool_ = std::make_shared<ValuePool>();
};

}  // namespace fuseline
