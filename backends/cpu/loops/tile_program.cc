#include "backends/cpu/loops/tile_program.h"

#include <algorithm>
#include <bit>

#include "backends/cpu/lowering.h"
#include "backends/cpu/threads/parallel.h"
#include "graph/host_tensor.h"

namespace fuseline::cpu {
namespace {

constexpr std::int64_t kEveryElement = -1;  // As the mask of a Run.

ElementType computed_type(ElementType type) { return is_half(type) ? ElementType::kFloat32 : type; }

// Roughly how many simple ops one of this kind costs.
double relative_cost(PointwiseKind kind) {
  const bool is_transcendental = kind >= PointwiseKind::kExp && kind <= PointwiseKind::kSoftplus;
  const bool divides = kind >= PointwiseKind::kDiv && kind <= PointwiseKind::kPow;
  return is_transcendental || divides ? 6 : 1;
}

bool is_dense_tile(const View& view, std::int64_t rows, std::int64_t columns) {
  return view.column_stride == 1 && (rows == 1 || view.row_stride == columns);
}

}  // namespace

std::int64_t TileProgram::best_tile() const {
  // Below the least, calling the kernels costs more than missing the cache.
  constexpr std::uint64_t kCacheShare = 32 << 10;
  return static_cast<std::int64_t>(
      std::clamp<std::uint64_t>(std::bit_floor(kCacheShare / live_bytes_), 1024, 4096));
}

std::int64_t TileProgram::buffer_bytes(std::int64_t tile) const {
  // The extra line keeps the buffers from falling into the same sets of the cache.
  return round_up(tile, kShortestRun) * widest_element_ + kCacheLineBytes;
}

std::int64_t TileProgram::slot_bytes() const {
  return round_up((buffers_ + std::ssize(constants_)) * std::int64_t{sizeof(Run)}, kCacheLineBytes);
}

std::int64_t TileProgram::memory_bytes(std::int64_t tile) const {
  return slot_bytes() + buffers_ * buffer_bytes(tile);
}

int TileProgram::Builder::define(ElementType type, Instruction instruction) {
  instruction.result = static_cast<Register>(registers_.size());
  instruction.bytes = size_of(type);
  registers_.push_back({type});
  program_.instructions_.push_back(instruction);
  program_.widest_element_ = std::max(program_.widest_element_, size_of(type));
  program_.work_ += kElementWork;
  return instruction.result;
}

int TileProgram::Builder::load(int view, ElementType type) {
  return define(type, {.opcode = Opcode::kLoad, .view = view});
}

int TileProgram::Builder::constant(const Tensor& scalar) {
  const Tensor copies = host_tensor(scalar.type(), {kShortestRun});
  copy_view(size_of(scalar.type()), {scalar.data(), 0, 0}, {copies.data(), 0}, 1, kShortestRun);
  registers_.push_back({scalar.type(), static_cast<int>(program_.constants_.size())});
  program_.constants_.push_back(copies);
  return static_cast<Register>(registers_.size()) - 1;
}

int TileProgram::Builder::compute(ElementKernel kernel, ElementType type,
                                  std::span<const Register> operands) {
  Instruction instruction = {.kernel = kernel, .opcode = Opcode::kCompute};
  std::ranges::copy(operands, instruction.operands.begin());
  return define(type, instruction);
}

int TileProgram::Builder::pointwise(PointwiseKind kind, ElementType type,
                                    std::span<const Register> operands) {
  const bool takes_float32 = registers_[operands.back()].type == ElementType::kFloat32;
  if (kind == PointwiseKind::kSelect && takes_float32) {
    if (const std::vector<Register>& less = registers_[operands[0]].compared; !less.empty()) {
      return compute(select_less_kernel(), type,
                     std::array{less[0], less[1], operands[1], operands[2]});
    }
  }
  const Register result =
      compute(pointwise_kernel(kind, registers_[operands.back()].type), type, operands);
  if (kind == PointwiseKind::kLess && takes_float32) {
    registers_[result].compared = {operands[0], operands[1]};
  }
  if (type == ElementType::kFloat32 && fits_chain(kind)) registers_[result].chain = {kind};
  program_.work_ += (relative_cost(kind) - 1) * kElementWork;
  return result;
}

int TileProgram::Builder::convert(Register value, ElementType type) {
  const Definition from = registers_[value];
  if (from.type == type) return value;
  if (const auto found = conversions_.find({value, type}); found != conversions_.end()) {
    return found->second;
  }
  Register result = 0;
  const bool has_float32_end = from.type == ElementType::kFloat32 || type == ElementType::kFloat32;
  if ((is_half(from.type) || is_half(type)) && !has_float32_end) {
    result = convert(convert(value, ElementType::kFloat32), type);
  } else if (from.constant >= 0) {
    const Tensor converted = host_tensor(type, {kShortestRun});
    const Run run = {program_.constants_[from.constant].data(), 0};
    cast_kernel(from.type, type)(converted.data(), run, run, run, run, kShortestRun);
    result = constant(converted);
  } else {
    result = compute(cast_kernel(from.type, type), type, {&value, 1});
  }
  return conversions_[{value, type}] = result;
}

// Squares and cubes are products. Returns -1 for any other power.
int TileProgram::Builder::power(Register base, Register exponent) {
  const Definition definition = registers_[exponent];
  if (definition.constant < 0) return -1;
  const double degree = real_at(program_.constants_[definition.constant], 0);
  if (degree != 2 && degree != 3) return -1;
  const auto times_base = [&](Register value) {
    return pointwise(PointwiseKind::kMul, definition.type, std::array{value, base});
  };
  return degree == 2 ? times_base(base) : times_base(times_base(base));
}

int TileProgram::Builder::apply(const Node& node, std::vector<Register> operands) {
  const ElementType result_type = node.result()->element();
  // A comparison or an integer would magnify the bits that a 16-bit operand should not have.
  for (std::size_t i = 0; !is_real(result_type) && i < operands.size(); ++i) {
    operands[i] = convert(operands[i], node.operands()[i]->element());
  }
  const auto* op = node.as<Pointwise>();
  if (op == nullptr) return convert(operands[0], result_type);

  for (Register& operand : operands) {
    operand = convert(operand, computed_type(registers_[operand].type));
  }
  if (op->kind == PointwiseKind::kPow) {
    if (const Register product = power(operands[0], operands[1]); product >= 0) return product;
  }
  return pointwise(op->kind, computed_type(result_type), operands);
}

int TileProgram::Builder::multiply(Register a, Register b) {
  constexpr ElementType kType = ElementType::kFloat32;
  return pointwise(PointwiseKind::kMul, kType, std::array{convert(a, kType), convert(b, kType)});
}

void TileProgram::Builder::store(int view, Register value, ElementType type) {
  value = convert(value, type);
  std::vector<Instruction>& instructions = program_.instructions_;
  program_.work_ += kElementWork;
  if (!instructions.empty() && instructions.back().opcode == Opcode::kCompute &&
      instructions.back().result == value) {
    instructions.back().opcode = Opcode::kComputeAndStore;
    instructions.back().view = view;
    return;
  }
  instructions.push_back({.opcode = Opcode::kStore,
                          .bytes = static_cast<std::uint8_t>(size_of(type)),
                          .view = view,
                          .operands = {value, -1, -1, -1}});
}

void TileProgram::Builder::keep(std::size_t index, Register value, ElementType type) {
  value = convert(value, type);
  program_.kept_.resize(std::max(program_.kept_.size(), index + 1));
  program_.kept_[index] = define(type, {.opcode = Opcode::kKeep, .operands = {value, -1, -1, -1}});
}

// A kept value counts a use after the last instruction, and so does the one that it may point to.
std::vector<int> TileProgram::Builder::count_uses() const {
  std::vector<int> uses(registers_.size());
  for (const Instruction& instruction : program_.instructions_) {
    for (const Register operand : instruction.operands) {
      if (operand >= 0) ++uses[operand];
    }
    if (instruction.opcode != Opcode::kKeep) continue;
    ++uses[instruction.result];
    ++uses[instruction.operands[0]];
  }
  return uses;
}

void TileProgram::Builder::drop_unused() {
  const std::vector<int> uses = count_uses();
  std::erase_if(program_.instructions_, [&](const Instruction& instruction) {
    return instruction.opcode == Opcode::kCompute && uses[instruction.result] == 0;
  });
}

// Moves arithmetic whose result goes only into more arithmetic down into that instruction.
void TileProgram::Builder::join_chains() {
  const std::vector<int> uses = count_uses();
  std::vector<Instruction*> extensible(registers_.size());  // By the register that each defines.
  for (Instruction& last : program_.instructions_) {
    if (last.result < 0 || registers_[last.result].chain.empty()) continue;
    std::vector<PointwiseKind>& chain = registers_[last.result].chain;
    Register left = last.operands[0];
    Register right = last.operands[1];
    if (extensible[left] == nullptr && chain[0] != PointwiseKind::kSub) std::swap(left, right);
    if (Instruction* first = extensible[left]) {
      chain.insert(chain.begin(), registers_[left].chain.begin(), registers_[left].chain.end());
      last.kernel = chain_kernel(chain);
      last.operands = first->operands;
      last.operands[chain.size()] = right;
      first->kernel = nullptr;
    }
    if (last.opcode == Opcode::kCompute && uses[last.result] == 1 && chain.size() < kLongestChain) {
      extensible[last.result] = &last;
    }
  }
  std::erase_if(program_.instructions_, [](const Instruction& instruction) {
    return instruction.opcode == Opcode::kCompute && instruction.kernel == nullptr;
  });
}

// Gives each register a buffer from its definition to its last use, the most recently freed first.
void TileProgram::Builder::assign_slots() {
  std::vector<int> uses_left = count_uses();
  std::vector<int> slots(registers_.size(), -1);
  std::vector<int> unused;
  int live_bytes = 0;
  const auto release = [&](Register name) {
    if (slots[name] < 0) return;
    unused.push_back(slots[name]);
    live_bytes -= size_of(registers_[name].type);
  };
  for (const Instruction& instruction : program_.instructions_) {
    if (instruction.result >= 0) {
      if (unused.empty()) unused.push_back(program_.buffers_++);
      slots[instruction.result] = unused.back();
      unused.pop_back();
      live_bytes += instruction.bytes;
      program_.live_bytes_ = std::max(program_.live_bytes_, live_bytes);
      if (uses_left[instruction.result] == 0) release(instruction.result);
    }
    for (const Register operand : instruction.operands) {
      if (operand >= 0 && --uses_left[operand] == 0) release(operand);
    }
  }
  // An absent operand names any slot, which its kernel ignores.
  const auto place = [&](Register& name) {
    const int constant = name < 0 ? -1 : registers_[name].constant;
    name = constant >= 0 ? program_.buffers_ + constant : name < 0 ? 0 : slots[name];
  };
  for (Instruction& instruction : program_.instructions_) {
    place(instruction.result);
    std::ranges::for_each(instruction.operands, place);
  }
  std::ranges::for_each(program_.kept_, place);
}

TileProgram TileProgram::Builder::build() && {
  drop_unused();
  join_chains();
  assign_slots();
  return std::move(program_);
}

TileProgram::Runner::Runner(const TileProgram& program, std::byte* memory, std::int64_t tile)
    : program_(program),
      slots_(reinterpret_cast<Run*>(memory)),
      buffers_(memory + program.slot_bytes()),
      buffer_bytes_(program.buffer_bytes(tile)) {
  for (Run* slot = slots_ + program.buffers_; const Tensor& constant : program.constants_) {
    *slot++ = {constant.data(), 0};
  }
}

void TileProgram::Runner::run(const View* views, std::int64_t rows, std::int64_t columns) const {
  // A short tile stays in the buffers, where the kernels may run past its end.
  const bool is_short = rows * columns < kShortestRun;
  const std::int64_t count = is_short ? kShortestRun : rows * columns;
  const auto is_direct = [&](const View& view) {
    return !is_short && is_dense_tile(view, rows, columns);
  };
  for (const Instruction& instruction : program_.instructions_) {
    const auto& [kernel, opcode, bytes, view_index, result, operands] = instruction;
    const View buffer = {buffers_ + result * buffer_bytes_, columns};
    const auto compute_into = [&](void* target) {
      const auto& [a, b, c, d] = instruction.operands;
      slots_[instruction.result] = {target, kEveryElement};
      instruction.kernel(target, slots_[a], slots_[b], slots_[c], slots_[d], count);
    };
    const auto copy_operand_to = [&](const View& target) {
      const auto& [data, mask] = slots_[instruction.operands[0]];
      const View source = {const_cast<void*>(data), columns & mask, 1 & mask};
      copy_view(instruction.bytes, source, target, rows, columns);
    };
    const View& view = views[view_index];
    switch (opcode) {
      case Opcode::kLoad:
        if (is_direct(view)) {
          slots_[result] = {view.data, kEveryElement};
        } else if (view.column_stride == 0 && (rows == 1 || view.row_stride == 0)) {
          copy_view(bytes, view, buffer, 1, kShortestRun);
          slots_[result] = {buffer.data, 0};
        } else {
          copy_view(bytes, view, buffer, rows, columns);
          slots_[result] = {buffer.data, kEveryElement};
        }
        break;
      case Opcode::kCompute:
        compute_into(buffer.data);
        break;
      case Opcode::kComputeAndStore:
        compute_into(is_direct(view) ? view.data : buffer.data);
        if (!is_direct(view)) copy_view(bytes, buffer, view, rows, columns);
        break;
      case Opcode::kStore:
        copy_operand_to(view);
        break;
      case Opcode::kKeep:
        slots_[result] = slots_[operands[0]];
        if (slots_[result].mask == kEveryElement) break;
        copy_operand_to(buffer);
        slots_[result] = {buffer.data, kEveryElement};
        break;
    }
  }
}

}  // namespace fuseline::cpu
