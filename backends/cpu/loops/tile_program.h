// Pointwise ops of any element types, run one after another over a tile that stays in cache.
//
// The program reads and writes numbered views. Each op, or each short chain of arithmetic, is one
// call of a vector kernel. A dense view is used in place; any other is gathered into, or scattered
// from, a buffer.
#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <span>
#include <vector>

#include "backends/cpu/kernels/copy.h"
#include "backends/cpu/kernels/elementwise.h"

namespace fuseline::cpu {

class TileProgram {
 public:
  class Builder;
  class Runner;

  // The elements in a tile whose buffers fit the first-level cache.
  [[nodiscard]] std::int64_t best_tile() const;
  // The work for each element, in the units of `threads_for`.
  [[nodiscard]] double work() const { return work_; }
  // What a Runner needs for tiles of up to `tile` elements.
  [[nodiscard]] std::int64_t memory_bytes(std::int64_t tile) const;

 private:
  enum class Opcode : std::uint8_t { kLoad, kCompute, kComputeAndStore, kStore, kKeep };

  // Operands and results name slots: first one for each buffer, then one for each constant.
  struct Instruction {
    ElementKernel kernel;
    Opcode opcode;
    std::uint8_t bytes;  // Of one element that is loaded or stored.
    int view;
    int result = -1;
    std::array<int, 4> operands = {-1, -1, -1, -1};
  };

  [[nodiscard]] std::int64_t buffer_bytes(std::int64_t tile) const;
  [[nodiscard]] std::int64_t slot_bytes() const;

  std::vector<Instruction> instructions_;
  std::vector<Tensor> constants_;  // kShortestRun copies of each.
  std::vector<int> kept_;          // Slots.
  int buffers_ = 0;
  int widest_element_ = 1;
  int live_bytes_ = 1;  // The most at any time, for one element of the tile.
  double work_ = 0;
};

// Takes ops in the order in which they run. 16-bit reals are computed in float32, and rounded only
// by a store, a Cast or a comparison.
class TileProgram::Builder {
 public:
  using Register = int;

  Register load(int view, ElementType type);
  Register constant(const Tensor& scalar);
  // `node` is a Pointwise or a Cast.
  Register apply(const Node& node, std::vector<Register> operands);
  // The product of two reals, in float32.
  Register multiply(Register a, Register b);
  void store(int view, Register value, ElementType type);
  // Leaves the value where the Runner's `kept(index)` finds it, with no copy if it is dense.
  void keep(std::size_t index, Register value, ElementType type);

  [[nodiscard]] TileProgram build() &&;

 private:
  struct Definition {
    ElementType type;
    int constant = -1;
    std::vector<PointwiseKind> chain;  // The ops of its instruction, if they fit a chain.
    std::vector<Register> compared;    // The operands of a Less of float32.
  };

  Register define(ElementType type, Instruction instruction);
  Register compute(ElementKernel kernel, ElementType type, std::span<const Register> operands);
  Register convert(Register value, ElementType type);
  Register pointwise(PointwiseKind kind, ElementType type, std::span<const Register> operands);
  Register power(Register base, Register exponent);
  [[nodiscard]] std::vector<int> count_uses() const;
  void drop_unused();
  void join_chains();
  void assign_slots();

  TileProgram program_;
  std::vector<Definition> registers_;
  std::map<std::pair<Register, ElementType>, Register> conversions_;
};

// Runs a program on one thread.
class TileProgram::Runner {
 public:
  // `memory` starts on a cache line and has `program.memory_bytes(tile)` bytes.
  Runner(const TileProgram& program, std::byte* memory, std::int64_t tile);

  // No view that is written may overlap another.
  void run(const View* views, std::int64_t rows, std::int64_t columns) const;
  // A dense tile, which is valid until the next run.
  [[nodiscard]] const void* kept(std::size_t index) const {
    return slots_[program_.kept_[index]].data;
  }

 private:
  const TileProgram& program_;
  Run* slots_;
  std::byte* buffers_;
  std::int64_t buffer_bytes_;
};

}  // namespace fuseline::cpu
