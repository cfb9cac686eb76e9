// Loop nests whose indices are records, and whose loads and stores are their fields.
#include <algorithm>
#include <bit>

#include "backends/cuda/codegen/loop_nest.h"
#include "passes/memory_plan.h"

namespace fuseline::cuda {
namespace {

constexpr std::int64_t kRecordSectorBytes = 32;
constexpr std::int64_t kStaticSharedBytes = 48 << 10;
constexpr std::int64_t kFewestRecordThreads = 32;
constexpr std::int64_t kMostRecordThreads = 256;

// Whether two loads take different fields of the same small records.
bool are_fields(const Instruction& a, const Instruction& b, int lane_axis) {
  const Dim record = a.index.stride(lane_axis);
  const Dim distance = b.index.start - a.index.start;
  return a.source == b.source && record.is_constant() && distance.is_constant() && distance != 0 &&
         std::abs(distance.constant()) < record.constant() && a.index.strides == b.index.strides;
}

bool reads_fields(const LoopNest& nest) {
  std::map<const Value*, const Instruction*> first_loads;
  return std::ranges::any_of(nest.instructions, [&](const Instruction& load) {
    return load.kind == Instruction::Kind::kLoad &&
           are_fields(*first_loads.try_emplace(load.source, &load).first->second, load,
                      nest.lane_axis());
  });
}

// Makes the load take the widest aligned pack around its element. Neighbouring fields then have the
// same load, which the compiler issues once.
void widen_field_load(Instruction& load) {
  if (!load.index.start.is_constant() || !load.tests.empty()) return;
  const auto is_aligned = [&](int width) {
    return element_count(load.source->shape()).is_multiple_of(width) &&
           std::ranges::all_of(load.index.strides,
                               [&](const auto& term) { return term.second.is_multiple_of(width); });
  };
  load.width = static_cast<int>(kValueAlignment) / size_of(load.type);
  while (!is_aligned(load.width)) load.width /= 2;
  load.pick = static_cast<int>(load.index.start.constant() & (load.width - 1));
  load.index.start = load.index.start - load.pick;
}

// The fields of a record, if `index` is at one of them in the index's own record, and otherwise 0.
std::int64_t fields_at(const LoopNest& nest, const Affine& index) {
  const Dim fields = index.stride(nest.lane_axis());
  const bool is_field = nest.kept.size() == 1 && index.strides.size() == 1 &&
                        fields.is_constant() && index.start.is_constant() &&
                        index.start.constant() >= 0 && index.start.constant() < fields.constant();
  return is_field ? fields.constant() : 0;
}

// For each thread, with the padding of kernels/codegen/records.cuh.
std::int64_t staged_bytes(const LoopNest& nest) {
  std::int64_t total = 0;
  for (const StagedRecords& records : nest.staged) {
    total += records.bytes() + (records.bytes() % (2 * kValueAlignment) == 0 ? kValueAlignment : 0);
  }
  return total;
}

// The position of `records` in the nest's list, which they join if it pays and there is room.
std::optional<int> stage(LoopNest& nest, const StagedRecords& records) {
  const auto position = std::ranges::find(nest.staged, records) - nest.staged.begin();
  if (position < std::ssize(nest.staged)) return position;
  // Records that tile a sector are as quick without, and so is reading those of less than a word.
  if (records.fields == 0 || kRecordSectorBytes % records.bytes() == 0 ||
      (records.source != nullptr && records.bytes() < 4)) {
    return std::nullopt;
  }
  nest.staged.push_back(records);
  if (staged_bytes(nest) * kFewestRecordThreads <= kStaticSharedBytes) return position;
  nest.staged.pop_back();
  return std::nullopt;
}

void stage_records(LoopNest& nest) {
  for (Store& store : nest.stores) {
    store.staged = stage(nest, {.result = store.result,
                                .type = nest.instructions[store.values[0]].type,
                                .fields = fields_at(nest, store.index)});
  }
  std::map<const Value*, int> loads;
  for (const Instruction& instruction : nest.instructions) ++loads[instruction.source];
  for (Instruction& load : nest.instructions) {
    if (load.kind != Instruction::Kind::kLoad || !load.tests.empty()) continue;
    const std::int64_t fields = fields_at(nest, load.index);
    // Staging reads whole records, which wastes too much if few of their fields are wanted.
    if (4 * loads[load.source] < fields ||
        element_count(load.source->shape()) != nest.count(nest.kept) * fields) {
      continue;
    }
    load.staged = stage(nest, {.source = load.source, .type = load.type, .fields = fields});
    load.is_early = !load.staged;
  }
}

}  // namespace

void arrange_fields(LoopNest& nest) {
  nest.has_fields = nest.has_fields || reads_fields(nest);
  if (!nest.has_fields) return;
  stage_records(nest);
  for (Instruction& instruction : nest.instructions) {
    if (instruction.kind == Instruction::Kind::kLoad) widen_field_load(instruction);
  }
}

int record_threads(const LoopNest& nest) {
  const std::int64_t fitting =
      std::min(kStaticSharedBytes / staged_bytes(nest), kMostRecordThreads);
  return static_cast<int>(std::bit_floor(static_cast<std::uint64_t>(fitting)));
}

}  // namespace fuseline::cuda
