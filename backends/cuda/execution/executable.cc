#include <atomic>
#include <chrono>
#include <future>
#include <mutex>

#include "backends/cuda/backend.h"
#include "backends/cuda/execution/callers_graphs.h"
#include "backends/cuda/execution/invocation.h"
#include "backends/cuda/plan/poison.h"
#include "backends/cuda/plan/program.h"
#include "backends/cuda/plan/queries.h"
#include "backends/lru_cache.h"
#include "graph/interrupt.h"

namespace fuseline::cuda {
namespace {

constexpr std::size_t kCachedPlanBytes = 16 << 20;

// A plan, and what has been learnt about it.
class CachedPlan {
 public:
  CachedPlan(const Program& program, Plan plan, const Graph& graph,
             std::shared_ptr<const Modules> modules)
      : program_(program),
        modules_(std::move(modules)),
        prepared_(std::move(plan), *modules_),
        outputs_(graph.outputs().size()),
        sharing_(graph.inputs().size() * outputs_) {}

  [[nodiscard]] const PreparedPlan& prepared() const { return prepared_; }
  [[nodiscard]] std::size_t bytes() const {
    return sizeof(*this) + footprint_bytes(prepared_.plan) + sharing_.size();
  }

  bool may_share_buffer(const Sizes& sizes, int input, int output) {
    std::atomic<Sharing>& known = sharing_[input * outputs_ + output];
    if (known == Sharing::kUnknown) {
      known = program_.may_share_buffer(prepared_.plan, sizes, input, output) ? Sharing::kSafe
                                                                              : Sharing::kUnsafe;
    }
    return known == Sharing::kSafe;
  }

 private:
  enum class Sharing : std::uint8_t { kUnknown, kSafe, kUnsafe };

  const Program& program_;
  const std::shared_ptr<const Modules> modules_;
  const PreparedPlan prepared_;
  const std::size_t outputs_;
  std::vector<std::atomic<Sharing>> sharing_;
};

std::string key_of_sizes(const Sizes& sizes) {
  std::string key;
  for (const auto& [symbol, size] : sizes) {
    key.append(symbol.c_str(), symbol.size() + 1);
    key.append(reinterpret_cast<const char*>(&size), sizeof size);
  }
  return key;
}

// All of an executable. A caller's graph shares it, since that holds its kernels and its memory.
class Runner : public std::enable_shared_from_this<Runner> {
 public:
  Runner(std::shared_ptr<const Graph> graph, BackendOptions options)
      : graph_(std::move(graph)),
        options_(std::move(options)),
        program_(*graph_, {options_.passes, constants_}),
        resources_{options_, DeviceConstants(constants_), GraphCache()} {}

  [[nodiscard]] PlanSummary describe(const Sizes& sizes) const {
    return summarize(program_.plan(sizes));
  }

  void run(const Call& call) {
    const GpuScope scope(gpu(options_.passes.target.index));
    options_.deferred_error->report();
    require_tensors_on(gpu().device, *graph_, call);
    const std::shared_ptr<CachedPlan> cached = plan_for(call.sizes);
    const PreparedPlan& prepared = cached->prepared();
    require_within_limit(prepared.plan, call.held_bytes);
    Staging staging = plan_staging(call, [&](int input, int output) {
      return cached->may_share_buffer(call.sizes, input, output);
    });

    // The thread's own stream runs beside those of other threads, yet after the default stream.
    const Lane lane = Lane::of(call.stream ? call.stream->handle() : CU_STREAM_PER_THREAD);
    if (lane.is_captured()) {
      if (staging.uses_host) invalid("a call in a stream capture needs every tensor on the GPU");
      if (prepared.routine.waits_on_host()) {
        unsupported("a model that branches on its data cannot be part of a stream capture");
      }
      release_for_dead_graphs();
      keep_for_graph(lane, shared_from_this());
    }
    Invocation(call, prepared, std::move(staging), lane, resources_).run();
  }

  bool enqueues_any_data(const Sizes& sizes) {
    const GpuScope scope(gpu(options_.passes.target.index));
    const std::shared_ptr<CachedPlan> cached = plan_for(sizes);
    return !cached->prepared().may_raise_alarm && !cached->prepared().routine.waits_on_host();
  }

  void keep_for_ever() { self_ = shared_from_this(); }

 private:
  void require_within_limit(const Plan& plan, std::int64_t held_bytes = 0) const {
    if (options_.memory_limit > 0 && plan.memory.arena_bytes + held_bytes > options_.memory_limit) {
      exhausted("the call needs ", plan.memory.arena_bytes + held_bytes,
                " bytes of workspace, and the memory limit is ", options_.memory_limit);
    }
  }

  // Before the first launch, so that running out of memory leaves the outputs as they were.
  void upload_constants(const Plan& plan) {
    for_each_step(plan.steps, [&](const Step& step) {
      for_each_location(step.action, [&](const Location& location) {
        if (location.space == Space::kConstant) resources_.constants.upload(location.index);
      });
    });
  }

  // Compiles the kernels, while the libraries load on another thread.
  [[nodiscard]] std::shared_ptr<const Modules> load_modules() const {
    const GpuScope scope(gpu(options_.passes.target.index));
    const std::future<void> libraries = std::async(std::launch::async, [&] {
      const GpuScope library_scope(gpu(options_.passes.target.index));
      program_.load_libraries();
    });
    std::vector<std::shared_ptr<const Kernel>> kernels = program_.kernels();
    kernels.push_back(poison_kernel());
    auto loaded = std::make_shared<const Modules>(std::move(kernels));
    open_capture_stream();
    libraries.wait();  // A library that is missing is reported by the plan that calls it.
    return loaded;
  }

  // The loading goes on if the call is interrupted, and is tried again if it fails.
  std::shared_ptr<const Modules> modules() {
    constexpr std::chrono::milliseconds kBetweenPolls(20);
    std::unique_lock lock(modules_mutex_);
    if (!modules_.valid()) modules_ = std::async(std::launch::async, &Runner::load_modules, this);
    const auto loading = modules_;
    lock.unlock();
    while (loading.wait_for(kBetweenPolls) != std::future_status::ready) poll_interrupt();
    try {
      return loading.get();
    } catch (...) {
      lock.lock();
      modules_ = {};
      throw;
    }
  }

  std::shared_ptr<CachedPlan> plan_for(const Sizes& sizes) {
    std::string key = key_of_sizes(sizes);
    std::unique_lock lock(plans_mutex_);
    if (const auto* found = plans_.find(key)) return *found;
    lock.unlock();
    release_for_dead_graphs();
    Plan plan = program_.plan(sizes);
    require_within_limit(plan);
    upload_constants(plan);
    if (takes<Alarm>(plan.steps)) add_poison_steps(*graph_, sizes, plan);
    auto cached = std::make_shared<CachedPlan>(program_, std::move(plan), *graph_, modules());
    lock.lock();
    if (const auto* found = plans_.find(key)) return *found;
    plans_.insert(std::move(key), cached, cached->bytes());
    return cached;
  }

  const std::shared_ptr<const Graph> graph_;
  const BackendOptions options_;
  std::vector<Tensor> constants_;
  const Program program_;
  std::mutex modules_mutex_;
  std::shared_future<std::shared_ptr<const Modules>> modules_;
  std::mutex plans_mutex_;
  LruCache<std::shared_ptr<CachedPlan>> plans_{kCachedPlanBytes};
  std::shared_ptr<Runner> self_;
  CallResources resources_;  // Last, so that it waits for work in flight before the rest goes.
};

class GpuExecutable final : public Executable {
 public:
  explicit GpuExecutable(std::shared_ptr<Runner> runner) : runner_(std::move(runner)) {}
  GpuExecutable(const GpuExecutable&) = delete;
  GpuExecutable& operator=(const GpuExecutable&) = delete;
  ~GpuExecutable() override {
    // A child leaks it: the parent's other threads may have been changing it, or compiling for it.
    if (is_gpu_lost_to_fork()) runner_->keep_for_ever();
    release_for_dead_graphs();
  }

  [[nodiscard]] PlanSummary describe(const Sizes& sizes) const override {
    return runner_->describe(sizes);
  }
  void run(const Call& call) override { runner_->run(call); }
  [[nodiscard]] bool enqueues_any_data(const Sizes& sizes) override {
    return runner_->enqueues_any_data(sizes);
  }

 private:
  std::shared_ptr<Runner> runner_;
};

}  // namespace

std::unique_ptr<Executable> make_executable(std::shared_ptr<const Graph> graph,
                                            const BackendOptions& options) {
  return std::make_unique<GpuExecutable>(std::make_shared<Runner>(std::move(graph), options));
}

}  // namespace fuseline::cuda
