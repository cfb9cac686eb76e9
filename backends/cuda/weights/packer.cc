#include "backends/cuda/weights/packer.h"

#include <algorithm>

#include "absl/strings/substitute.h"
#include "backends/cuda/simple/simple_kernel.h"
#include "backends/cuda/weights/job_source.h"
#include "graph/host_tensor.h"
#include "ops/source.h"

namespace fuseline::cuda {
namespace {

constexpr std::int64_t kPackedAlignment = 256;
constexpr std::int64_t kFilledBytes = 16;  // By one store.
constexpr std::int64_t kFillsPerThread = 8;
constexpr std::size_t kMostPointers = 4000;  // A kernel's parameters have 32,764 bytes.

constexpr const char* kPackSource = R"(#include "backends/cuda/kernels/pack_weights.cuh"

namespace fuseline::cuda::packing {

$0extern "C" __global__ void pack_weights(const __grid_constant__ Pointers<$1> pointers,
                                        uint4* filled, int64_t count, uint32_t pattern) {
  take_turn();
  fill(filled, count, pattern);
  Dealer dealer(pointers.at);
$2}

}
)";

// `buffer` starts as zeros.
void place_on_host(const Arrangement& arrangement, const Tensor& buffer) {
  const Tensor& from = *constant_of(arrangement.weight);
  const Tensor to = Tensor::borrow(
      arrangement.type, {(buffer.size() - arrangement.start) / size_of(arrangement.type)},
      static_cast<std::byte*>(buffer.data()) + arrangement.start);
  const std::int64_t lines = arrangement.weight_lines();
  for (std::int64_t line = 0; line < lines; ++line) {
    for (std::int64_t k = 0; k < arrangement.length; ++k) {
      const std::int64_t index =
          arrangement.by_columns ? k * lines + line : line * arrangement.length + k;
      std::int64_t place = arrangement.lines[line] + arrangement.elements[k];
      if (arrangement.is_swizzled) place ^= place >> 3 & 0x38;
      if (from.type() == to.type()) {
        copy_element(from, index, to, place);
      } else {
        set_real(to, place, real_at(from, index));
      }
    }
  }
}

PackJob job_in_own_order(const Value* weight) {
  const std::int64_t count = element_count(weight->shape()).constant();
  // A warp works through its line in rounds, which a division keeps from overlapping. So a small
  // weight has lines of one round.
  std::int64_t length = count <= 4096 && count % 32 == 0 ? 32 : 256;
  while (count % length != 0) --length;
  return {{.weight = weight,
           .type = weight->element(),
           .length = length,
           .lines = evenly_spaced(count / length, length),
           .elements = evenly_spaced(length)}};
}

bool is_constant_job(const PackJob& job) {
  return std::ranges::all_of(job, constant_of, &Arrangement::weight);
}

}  // namespace

Location WeightPacker::add_constant(Tensor data) {
  constants_->push_back(std::move(data));
  return {Space::kConstant, static_cast<int>(constants_->size()) - 1};
}

Location WeightPacker::pack(const Node& node, std::int64_t bytes, std::span<const PackJob> jobs) {
  if (std::ranges::all_of(jobs, is_constant_job)) {
    const Tensor buffer = host_tensor(ElementType::kUInt8, {bytes});
    std::ranges::fill(buffer.values<std::uint8_t>(), 0);
    for (const PackJob& job : jobs) {
      for (const Arrangement& arrangement : job) place_on_host(arrangement, buffer);
    }
    return add_constant(buffer);
  }
  if (first_node_ == nullptr) first_node_ = &node;
  const Location buffer = {.offset = bytes_};
  bytes_ += round_up(bytes, kPackedAlignment);
  for (const PackJob& job : jobs) {
    std::vector<Pointer> starts;
    for (const Arrangement& arrangement : job) starts.emplace_back(buffer + arrangement.start);
    add_job(job, std::move(starts), &node);
  }
  return buffer;
}

Location WeightPacker::keep(const Node& node, const Value* weight) {
  if (const Tensor* constant = constant_of(weight)) return add_constant(*constant);
  const PackJob job = job_in_own_order(weight);
  return pack(node, weight->type().bytes().constant(), {&job, 1});
}

void WeightPacker::compute_ahead(const Value* weight) {
  if (first_node_ == nullptr) first_node_ = weight->producer();
  computed_ahead_.push_back(weight);
  add_job(job_in_own_order(weight), {weight}, nullptr);
}

void WeightPacker::add_job(const PackJob& job, std::vector<Pointer> starts, const Node* fusion) {
  JobSource source = write_pack_job(job);
  const auto [table, is_new] = tables_.try_emplace(source.offsets);
  if (is_new) {
    const Tensor offsets = host_tensor(ElementType::kInt32, {std::ssize(source.offsets)});
    std::ranges::copy(source.offsets, offsets.values<std::int32_t>().begin());
    table->second = add_constant(offsets);
  }
  std::vector<Pointer> pointers = std::move(starts);
  pointers.insert(pointers.begin(), table->second);
  for (const Value* value : source.sources) {
    if (const Tensor* constant = constant_of(value)) {
      pointers.emplace_back(add_constant(*constant));
    } else {
      pointers.emplace_back(fusion != nullptr ? fusion->operand(value->index()) : value);
    }
  }

  if (launches_.empty() || launches_.back().pointers + pointers.size() > kMostPointers) {
    launches_.emplace_back();
  }
  Launch& launch = launches_.back();
  auto kind = std::ranges::find(launch.kinds, source.members, &JobKind::members);
  if (kind == launch.kinds.end()) kind = launch.kinds.insert(kind, {std::move(source.members)});
  ++kind->count;
  kind->pointers.insert(kind->pointers.end(), pointers.begin(), pointers.end());
  launch.pointers += pointers.size();
  launch.warps += std::ssize(job.front().lines);
}

void WeightPacker::finish() {
  for (Launch& launch : launches_) {
    std::string structs;
    std::string deals;
    for (int index = 0; const JobKind& kind : launch.kinds) {
      absl::SubstituteAndAppend(&structs, "struct Job$0 {\n$1};\n\n", index, kind.members);
      absl::SubstituteAndAppend(&deals, "  dealer.deal<Job$0, $1>();\n", index++, kind.count);
    }
    launch.kernel = std::make_shared<const Kernel>(
        Kernel{"pack_weights", absl::Substitute(kPackSource, structs, launch.pointers, deals)});
  }
}

std::vector<std::shared_ptr<const Kernel>> WeightPacker::kernels() const {
  std::vector<std::shared_ptr<const Kernel>> all;
  all.reserve(launches_.size());
  for (const Launch& launch : launches_) all.push_back(launch.kernel);
  return all;
}

void WeightPacker::reserve(MemoryPlan& memory, int steps) const {
  if (bytes_ == 0) return;
  const std::int64_t offset = round_up(memory.arena_bytes, kPackedAlignment);
  memory.scratch[kPackedWeights] = {.offset = offset};
  memory.slices.push_back({first_node_, true, offset, bytes_, 0, steps});
  memory.arena_bytes = offset + bytes_;
}

void WeightPacker::plan(Plan& plan) const {
  for (const Launch& launch : launches_) {
    Locations pointers;
    for (const JobKind& kind : launch.kinds) {
      for (const Pointer& pointer : kind.pointers) {
        const auto* location = std::get_if<Location>(&pointer);
        pointers.push_back(location != nullptr
                               ? packed_in(plan.memory, *location)
                               : plan.memory.values.at(std::get<const Value*>(pointer)));
      }
    }
    plan.steps.push_back({first_node_, launch_of_threads(launch.kernel, 32 * launch.warps,
                                                         {std::move(pointers), std::int64_t{0},
                                                          std::int64_t{0}, 0})});
  }
}

void WeightPacker::take_over_first_fill(Plan& plan) const {
  if (launches_.empty() || plan.steps.size() <= launches_.size()) return;
  const auto next = plan.steps.begin() + std::ssize(launches_);
  const auto* fill = std::get_if<MemoryFill>(&next->action);
  if (fill == nullptr || fill->to.space != Space::kArena || fill->to.offset % kFilledBytes != 0 ||
      fill->bytes % kFilledBytes != 0) {
    return;
  }
  auto& launch = std::get<KernelLaunch>(std::prev(next)->action);
  const std::int64_t count = fill->bytes / kFilledBytes;
  launch = launch_of_threads(launch.kernel,
                             std::max(32 * launches_.back().warps, count / kFillsPerThread),
                             {launch.arguments.front(), fill->to, count,
                              static_cast<std::int32_t>(fill->value * 0x01010101U)});
  plan.steps.erase(next);
}

}  // namespace fuseline::cuda
