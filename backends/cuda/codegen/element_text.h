// The CUDA text of a nest's indices, values and stores at one pack of indices. Instruction i is the
// value `vi`, index variable i is `ii`, and parameter i is `pi`.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "backends/cuda/codegen/body_text.h"

namespace fuseline::cuda {

class ElementWriter {
 public:
  // Writes for packs of `lanes`, and adds to `parameters` those that its text uses.
  ElementWriter(const LoopNest& nest, const PackLayout& layout, int lanes, Precision precision,
                std::vector<BodyParameter>& parameters)
      : nest_(nest),
        layout_(layout),
        lanes_(lanes),
        precision_(precision),
        parameters_(parameters) {}

  [[nodiscard]] int lanes() const { return lanes_; }
  // The rows that a pack lies across, and the subscript that picks a lane's.
  [[nodiscard]] int row_lanes() const { return nest_.is_last_axis_kept ? lanes_ : 1; }
  [[nodiscard]] const char* row_lane() const { return nest_.is_last_axis_kept ? "[lane]" : "[0]"; }

  // Defines the index variables from the flat indices `kept` and `reduced`.
  std::string coordinates();
  std::string index(const Affine& index);
  std::string source_pointer(const Value* source);
  std::string result_pointer(int result, ElementType type);
  std::string element(const std::string& pointer, const Affine& offset);

  // The type of a load's pack, and an expression for it.
  [[nodiscard]] std::string loaded_type(int id) const;
  std::string load(int id);
  // Where an instruction's value at `lane` is kept, and how it is computed.
  [[nodiscard]] std::string value(int id) const;
  std::string expression(int id);
  // The instruction whose accumulator this one reads. A mean shares that of a variance of its
  // operand.
  [[nodiscard]] int accumulator_of(int id) const;

  // Runs `statements` for each of `lanes`, and makes the stores that pass `wanted`.
  std::string with_stores(int lanes, std::string statements,
                          const std::function<bool(const Store&)>& wanted);

 private:
  [[nodiscard]] const Instruction& at(int id) const { return nest_.instructions[id]; }
  std::string parameter(const BodyParameter& wanted);
  std::string size(const Dim& size, BodyParameter::Kind kind = BodyParameter::Kind::kSize);
  std::string quotient(const std::string& number, const Dim& divisor);
  std::string take_digit(std::string& text, int id, const std::string& number);
  std::string test(const IndexTest& test);
  std::string load_address(int id);
  std::string store_address(int id);
  [[nodiscard]] Dim lane_stride(const Affine& index) const;
  [[nodiscard]] int load_width(int id) const;
  std::string pack_of(int id);
  [[nodiscard]] std::string accumulator_result(int id) const;
  std::string choose(const Instruction& choice);
  std::string gather(const Instruction& load);

  const LoopNest& nest_;
  const PackLayout& layout_;
  int lanes_;
  Precision precision_;
  std::vector<BodyParameter>& parameters_;
};

// The type of a Reduce's accumulator, from kernels/codegen/accumulators.cuh.
std::string accumulator_type(const Instruction& accumulator);
// Runs `statements` with each `lane` below `lanes`.
std::string over_lanes(int lanes, const std::string& statements);

}  // namespace fuseline::cuda
