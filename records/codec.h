// Between arrays of C++ records and the tensors of a record function's model.
#pragma once

#include <string>
#include <vector>

#include "records/interval.h"

namespace fuseline::records::detail {

// Neighbouring leaves of one array with one range, or a single leaf: a [records, leaves] tensor.
struct Field {
  std::string name;
  ElementType type;
  std::size_t offset;
  Interval range;
  std::vector<std::string> leaves;

  [[nodiscard]] std::int64_t width() const { return std::ssize(leaves); }
  [[nodiscard]] std::int64_t bytes() const { return width() * size_of(type); }
};

class Codec {
 public:
  // Throws if a range is empty or does not suit its type.
  explicit Codec(const Definition& definition);

  // The fields' leaves, in order, are those of the record and of the result.
  [[nodiscard]] const std::vector<Field>& inputs() const { return inputs_; }
  [[nodiscard]] const std::vector<Field>& outputs() const { return outputs_; }

  // Fills host tensors from `count` records, starting at `first`. Throws if one is out of range.
  void encode(const void* records, std::int64_t first, std::int64_t count,
              const Tensors& inputs) const;
  void decode(const Tensors& outputs, std::int64_t first, std::int64_t count, void* results) const;

 private:
  [[noreturn]] void report_out_of_range(const std::byte* records, std::int64_t first) const;

  std::vector<Field> inputs_;
  std::vector<Field> outputs_;
  std::int64_t record_bytes_;
  std::int64_t result_bytes_;
};

// New host tensors for `count` records.
Tensors allocate_fields(const std::vector<Field>& fields, std::int64_t count);

}  // namespace fuseline::records::detail
