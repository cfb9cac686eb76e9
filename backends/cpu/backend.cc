#include "backends/cpu/backend.h"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "absl/container/inlined_vector.h"
#include "backends/cpu/program.h"
#include "backends/cpu/threads/host_limits.h"
#include "backends/cpu/threads/team.h"
#include "backends/cpu/workspace.h"
#include "backends/lru_cache.h"
#include "graph/fork.h"

namespace fuseline::cpu {
namespace {

constexpr std::size_t kCachedPlanBytes = 32 << 20;
constexpr std::int64_t kGuardBytes = 256;
constexpr auto kGuardValue = std::byte{0xA5};
constexpr int kNanByte = 0xFF;  // Repeated, it is NaN in every real type.

// Where a plan finds each input, then each output.
using Addresses = absl::InlinedVector<std::byte*, 128>;

std::uintptr_t address_of(const Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.data());
}

bool shares_memory(const Tensor& a, const Tensor& b) {
  return std::max(address_of(a), address_of(b)) <
         std::min(address_of(a) + a.size_bytes(), address_of(b) + b.size_bytes());
}

// Calls visit(position, tensor, is_staged) for each input and then each output. A staged tensor
// goes through the workspace, because the plan cannot take it misaligned, or because it is an
// output that overlaps an input.
template <class Visit>
void for_each_tensor(const Plan& plan, const Call& call, const Visit& visit) {
  const auto is_misaligned = [](const Tensor& tensor) {
    return address_of(tensor) % size_of(tensor.type()) != 0 && tensor.size() > 0;
  };
  std::size_t position = 0;
  for (const Tensor& input : call.inputs) {
    visit(position, input, plan.needs_alignment[position] && is_misaligned(input));
    ++position;
  }
  for (const Tensor& output : call.outputs) {
    const auto is_overwritten = [&](const Tensor& input) { return shares_memory(input, output); };
    visit(position++, output,
          is_misaligned(output) || std::ranges::any_of(call.inputs, is_overwritten));
  }
}

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(std::shared_ptr<const Graph> graph, const BackendOptions& options)
      : program_(std::move(graph)),
        threads_(std::max(options.passes.target.processors, 1)),
        memory_limit_(options.memory_limit),
        guard_bytes_(options.checked_memory ? kGuardBytes : 0) {}

  [[nodiscard]] PlanSummary describe(const Sizes& sizes) const override {
    Plan plan = new_plan(sizes, threads_);
    PlanSummary summary = {.slices = std::move(plan.slices), .workspace_bytes = plan.arena_bytes};
    for (const Plan::Entry& entry : plan.entries) {
      summary.steps.push_back(
          {entry.node, entry.step.action, entry.step.detail, Device::kCpu, true});
    }
    for (const MemoryCopy& copy : plan.final_copies) {
      summary.steps.push_back(
          {nullptr, "copy", absl::StrCat(copy.bytes, " bytes"), Device::kCpu, false});
    }
    return summary;
  }

  void run(const Call& call) override {
    const std::shared_ptr<const Plan> plan =
        plan_for(call.sizes, call.threads > 0 ? call.threads : threads_);
    std::int64_t bytes = plan->arena_bytes;
    for_each_tensor(*plan, call, [&](std::size_t, const Tensor& tensor, bool is_staged) {
      if (is_staged) bytes = round_up(bytes, kCacheLineBytes) + tensor.size_bytes();
    });
    if (memory_limit_ > 0 && bytes + call.held_bytes > memory_limit_) {
      exhausted("the workspace needs ", bytes + call.held_bytes, " bytes, but the memory limit is ",
                memory_limit_);
    }

    std::optional<WorkspacePool::Lease> workspace;
    std::byte* arena = nullptr;
    if (const std::int64_t guarded_bytes = bytes + 2 * guard_bytes_; guarded_bytes > 0) {
      void* block = call.allocate ? call.allocate(guarded_bytes)
                                  : workspace.emplace(*workspaces_, guarded_bytes).data();
      arena = static_cast<std::byte*>(block) + guard_bytes_;
    }
    if (guard_bytes_ > 0) poison(arena, bytes);
    const Addresses addresses = stage(*plan, call, arena);
    plan->run(addresses.data(), addresses.data() + call.inputs.size(), arena, call.observer);
    if (call.threads > 0) rest_helpers();  // The host framework's threads come next.
    if (guard_bytes_ > 0) check_guards(arena, bytes);
    for (std::size_t position = call.inputs.size(); const Tensor& output : call.outputs) {
      const std::byte* written = addresses[position++];
      if (written != output.data()) std::memcpy(output.data(), written, output.size_bytes());
    }
  }

 private:
  [[nodiscard]] Plan new_plan(const Sizes& sizes, int threads) const {
    const ForkGuard guard;  // Lowerings lock what they pack on first use.
    return program_.plan(sizes, threads);
  }

  std::shared_ptr<const Plan> plan_for(const Sizes& sizes, int threads) {
    std::unique_lock lock(plans_mutex_);
    key_.clear();
    absl::StrAppend(&key_, threads, ";");
    for (const auto& [name, size] : sizes) absl::StrAppend(&key_, name, "=", size, ";");
    if (const auto* cached = plans_.find(key_)) return *cached;

    std::string key = key_;
    lock.unlock();  // Calls at known sizes need not wait for this one's planning.
    auto plan = std::make_shared<const Plan>(new_plan(sizes, threads));
    lock.lock();
    if (plans_.find(key) == nullptr) plans_.insert(std::move(key), plan, plan->held_bytes());
    return plan;
  }

  // Gives each tensor its address, past the plan's part of the arena if it is staged.
  static Addresses stage(const Plan& plan, const Call& call, std::byte* arena) {
    std::int64_t used = plan.arena_bytes;
    Addresses addresses;
    for_each_tensor(plan, call, [&](std::size_t position, const Tensor& tensor, bool is_staged) {
      addresses.push_back(static_cast<std::byte*>(tensor.data()));
      if (!is_staged) return;
      addresses.back() = arena + round_up(used, kCacheLineBytes);
      used = round_up(used, kCacheLineBytes) + tensor.size_bytes();
      if (position < call.inputs.size()) {
        std::memcpy(addresses.back(), tensor.data(), tensor.size_bytes());
      }
    });
    return addresses;
  }

  static void poison(std::byte* arena, std::int64_t bytes) {
    std::fill_n(arena - kGuardBytes, kGuardBytes, kGuardValue);
    std::memset(arena, kNanByte, bytes);
    std::fill_n(arena + bytes, kGuardBytes, kGuardValue);
  }

  static void check_guards(const std::byte* arena, std::int64_t bytes) {
    for (const std::byte* guard : {arena - kGuardBytes, arena + bytes}) {
      if (std::count(guard, guard + kGuardBytes, kGuardValue) != kGuardBytes) {
        internal_error("a CPU kernel wrote outside the workspace");
      }
    }
  }

  Program program_;
  int threads_;
  std::int64_t memory_limit_;
  std::int64_t guard_bytes_;
  std::shared_ptr<WorkspacePool> workspaces_ = WorkspacePool::shared();

  ForkSafeMutex plans_mutex_;
  LruCache<std::shared_ptr<const Plan>> plans_{kCachedPlanBytes};
  std::string key_;  // Kept for its capacity.
};

}  // namespace

Target host_target(int threads) {
  return {.processors = threads > 0 ? threads : default_threads()};
}

std::unique_ptr<Executable> make_executable(std::shared_ptr<const Graph> graph,
                                            const BackendOptions& options) {
  return std::make_unique<CpuExecutable>(std::move(graph), options);
}

}  // namespace fuseline::cpu
