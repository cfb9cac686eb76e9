#include "backends/cpu/attention/side_values.h"

#include <algorithm>

#include "backends/cpu/threads/parallel.h"
#include "graph/host_tensor.h"
#include "graph/interpret.h"
#include "ops/source.h"

namespace fuseline::cpu {
namespace {

void run_preparation(const SideBuffers::Preparation& side, std::byte* const* buffers,
                     std::byte* scratch) {
  parallel_for(side.threads, side.tiling.tiles(),
               [&](int thread, std::int64_t first, std::int64_t last) {
                 std::byte* own = scratch + side.own_at + thread * side.own_bytes;
                 auto* views = reinterpret_cast<View*>(own);
                 const TileProgram::Runner runner(side.program, own + side.program_at,
                                                  side.program.best_tile());
                 for (std::int64_t tile = first; tile < last; ++tile) {
                   const auto [rows, columns] = side.tiling.locate(tile, buffers, views);
                   runner.run(views, rows, columns);
                 }
               });
}

// `extents`, with 1 along each axis on which all of `streams` stand still.
Extents distinct_part(Extents extents, std::span<const Stream> streams) {
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    const auto stands_still = [&](const Stream& stream) {
      return stream.access.strides[axis] == 0;
    };
    if (std::ranges::all_of(streams, stands_still)) extents[axis] = 1;
  }
  return extents;
}

}  // namespace

std::int64_t SideBuffers::held_bytes() const {
  std::int64_t bytes = 0;
  for (const auto& buffer : buffers) {
    if (const auto* known = std::get_if<Tensor>(&buffer)) bytes += known->size_bytes();
  }
  return bytes;
}

void SideBuffers::fill(std::byte* const* all, std::byte** next, std::byte* scratch_start) const {
  for (const auto& buffer : buffers) {
    if (const auto* side = std::get_if<Preparation>(&buffer)) {
      *next++ = scratch_start + side->result_at;
      run_preparation(*side, all, scratch_start);
    } else {
      *next++ = static_cast<std::byte*>(std::get<Tensor>(buffer).data());
    }
  }
}

SidePlanner::SidePlanner(const AttentionBody& body, const Sizes& sizes, int threads,
                         int first_buffer, SideBuffers& buffers)
    : body_(body),
      sizes_(sizes),
      threads_(threads),
      first_buffer_(first_buffer),
      buffers_(buffers),
      scores_(evaluate(body.products->shape(), sizes)) {
  for (std::vector<const Value*> pending = {body.products}; !pending.empty();) {
    const Value* value = pending.back();
    pending.pop_back();
    if (!of_products_.insert(value).second) continue;
    for (const Node* user : value->users()) pending.push_back(user->result());
  }
}

const SideValue* SidePlanner::find(Value* value) {
  if (!planned_.contains(value)) planned_[value] = plan(value);
  const std::optional<SideValue>& side = planned_[value];
  return side ? &*side : nullptr;
}

int SidePlanner::next_buffer() const {
  return first_buffer_ + static_cast<int>(buffers_.buffers.size());
}

// Null for a constant of one element, and for what is computed.
const SideValue* SidePlanner::in_place(Value* value) {
  if (scalar_of(value) || (value->producer() != nullptr && is_elementwise(*value->producer()))) {
    return nullptr;
  }
  if (!in_place_.contains(value)) {
    const StridedView view = view_for_reading(value);
    const Node* source = view.base->producer();
    const int buffer = source == nullptr ? view.base->index() : next_buffer();
    if (source != nullptr) {
      buffers_.buffers.emplace_back(interpret(source->op(), {}, {view.base->type()}, sizes_)[0]);
    }
    in_place_[value] = {stream_of(buffer, view, sizes_), value->element()};
  }
  return &in_place_[value];
}

std::optional<SideValue> SidePlanner::plan(Value* value) {
  constexpr std::int64_t kFewestRepeats = 4;
  if (of_products_.contains(value) || scalar_of(value)) return std::nullopt;
  std::optional<SideValue> as_it_lies;
  if (const SideValue* side = in_place(value)) {
    const std::int64_t step = side->stream.access.strides.back();
    as_it_lies = *side;
    if (!is_half(side->type) && (step == 0 || step == 1)) return as_it_lies;
  }

  ScoreFormula formula([&](Value* operand) { return in_place(operand); });
  const ElementType type = is_half(value->element()) ? ElementType::kFloat32 : value->element();
  const int result = formula.compute(value);
  formula.program.store(static_cast<int>(formula.streams.size()), result, type);

  // It must be no larger than some array that is there already.
  const std::size_t rank = body_.batch.size();
  std::int64_t room = element_count(std::span(scores_).first(rank)) *
                      std::max(scores_[rank], scores_[rank + 1]) * body_.key_width;
  for (const Stream& stream : formula.streams) {
    room = std::max(room, element_count(distinct_part(scores_, {&stream, 1})));
  }
  const Extents extents = distinct_part(scores_, formula.streams);
  const std::int64_t count = element_count(extents);
  if (count == 0 || count > room || element_count(scores_) / count < kFewestRepeats) {
    return as_it_lies;
  }
  return prepare(std::move(formula.program).build(), std::move(formula.streams), extents, type);
}

SideValue SidePlanner::prepare(TileProgram program, std::vector<Stream> streams,
                               const Extents& extents, ElementType type) {
  const std::int64_t count = element_count(extents);
  const int threads = threads_for(program.work() * static_cast<double>(count), threads_);
  streams.push_back({next_buffer(), size_of(type), {0, broadcast_strides(extents)}});
  const Tiling tiling(extents, streams, program.best_tile());
  ScratchLayout own;
  own.add_array<View>(std::ssize(streams));
  const std::int64_t program_at = own.add(program.memory_bytes(program.best_tile()));
  buffers_.buffers.emplace_back(
      SideBuffers::Preparation{.program = std::move(program),
                               .tiling = tiling,
                               .threads = threads,
                               .result_at = buffers_.scratch.add(count * size_of(type)),
                               .own_at = buffers_.scratch.add(threads * own.bytes()),
                               .own_bytes = own.bytes(),
                               .program_at = program_at});
  return {streams.back(), type};
}

}  // namespace fuseline::cpu
