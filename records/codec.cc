#include "records/codec.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "graph/host_tensor.h"

namespace fuseline::records::detail {
namespace {

// The records of a block stay in the first-level cache while each field is taken from them.
constexpr std::int64_t kBlockRecords = 128;

Interval leaf_range(const PartLayout& part, std::size_t index) {
  const LeafLayout& leaf = part.leaves[index];
  if (part.low.empty()) return Interval::of(leaf.type);
  const auto bound = [&](const std::vector<Integer>& bounds) {
    if (bounds.size() != 1 && bounds.size() != part.leaves.size()) {
      invalid("a bound of '", part.name, "' must be one integer, or one for each of its ",
              part.leaves.size(), " leaves");
    }
    return value_of(bounds[index % bounds.size()]);
  };
  const Interval range = {bound(part.low), bound(part.high)};
  if (range.low > range.high || !range.fits(leaf.type)) {
    invalid("the range ", range.to_string(), " of ", leaf.name, " is empty or does not fit ",
            name_of(leaf.type));
  }
  return range;
}

// "keys" for "keys[2][3]".
std::string array_name(std::string name) {
  while (name.ends_with(']') && name.find('[') != std::string::npos) name.erase(name.rfind('['));
  return name;
}

void append_fields(const PartLayout& part, std::vector<Field>& fields) {
  std::string array;
  for (std::size_t i = 0; i < part.leaves.size(); ++i) {
    const LeafLayout& leaf = part.leaves[i];
    const Interval range = leaf_range(part, i);
    const bool continues = std::exchange(array, array_name(leaf.name)) == array_name(leaf.name);
    if (!continues || fields.back().range != range) {
      fields.push_back({continues ? leaf.name : array, leaf.type, leaf.offset, range});
    }
    fields.back().leaves.push_back(leaf.name);
  }
}

void require_distinct_names(const Definition& definition) {
  std::set<std::string> names;
  for (const PartLayout& argument : definition.arguments) {
    if (argument.name.empty()) invalid("an argument has no name");
    if (argument.name == definition.result.name) {
      invalid("an argument cannot be named '", argument.name, "', as the function's result is");
    }
    if (!names.insert(argument.name).second) {
      invalid("two arguments are named '", argument.name, "'");
    }
  }
}

struct Rows {
  std::byte* data;
  std::int64_t pitch;
};

// Each row is at least kPiece bytes long. Its last piece overlaps the one before it.
template <std::int64_t kPiece>
void copy_rows(Rows from, Rows to, std::int64_t count, std::int64_t bytes) {
  if constexpr (kPiece > 1) {
    if (bytes < kPiece) return copy_rows<kPiece / 2>(from, to, count, bytes);
  }
  for (std::int64_t start = 0; start < bytes; start += kPiece) {
    const std::int64_t offset = std::min(start, bytes - kPiece);
#pragma GCC unroll 4
    for (std::int64_t row = 0; row < count; ++row) {
      std::memcpy(to.data + row * to.pitch + offset, from.data + row * from.pitch + offset, kPiece);
    }
  }
}

void copy_field(const Field& field, Rows from, Rows to, std::int64_t count) {
  copy_rows<32>(from, to, count, field.bytes());
}

// Unsigned distances from the low bound serve for signed types too.
template <class Unsigned>
bool all_within(const std::byte* data, std::int64_t count, const Interval& range) {
  const auto* values = reinterpret_cast<const Unsigned*>(data);
  const auto low = static_cast<Unsigned>(range.low);
  Unsigned farthest = 0;
  for (std::int64_t i = 0; i < count; ++i) farthest = std::max<Unsigned>(farthest, values[i] - low);
  return farthest <= range.high - range.low;
}

bool is_in_range(const Field& field, const std::byte* data, std::int64_t count) {
  switch (size_of(field.type)) {
    case 1:
      return all_within<std::uint8_t>(data, count, field.range);
    case 2:
      return all_within<std::uint16_t>(data, count, field.range);
    case 4:
      return all_within<std::uint32_t>(data, count, field.range);
    default:
      return all_within<std::uint64_t>(data, count, field.range);
  }
}

std::vector<Rows> rows_of(const std::vector<Field>& fields, const Tensors& tensors) {
  std::vector<Rows> rows;
  rows.reserve(fields.size());
  for (const Field& field : fields) {
    rows.push_back({static_cast<std::byte*>(tensors.at(field.name).data()), field.bytes()});
  }
  return rows;
}

}  // namespace

Codec::Codec(const Definition& definition)
    : record_bytes_(static_cast<std::int64_t>(definition.record_bytes)),
      result_bytes_(static_cast<std::int64_t>(definition.result_bytes)) {
  require_distinct_names(definition);
  for (const PartLayout& argument : definition.arguments) append_fields(argument, inputs_);
  append_fields(definition.result, outputs_);
  if (inputs_.empty() || outputs_.empty()) {
    invalid("a record function needs arguments and a result");
  }
}

void Codec::encode(const void* records, std::int64_t first, std::int64_t count,
                   const Tensors& inputs) const {
  auto* bytes = static_cast<std::byte*>(const_cast<void*>(records));
  std::vector<Rows> rows = rows_of(inputs_, inputs);
  for (std::int64_t start = first; start < first + count; start += kBlockRecords) {
    const std::int64_t block = std::min(kBlockRecords, first + count - start);
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      const Field& field = inputs_[i];
      copy_field(field, {bytes + start * record_bytes_ + field.offset, record_bytes_}, rows[i],
                 block);
      if (field.range != Interval::of(field.type) &&
          !is_in_range(field, rows[i].data, block * field.width())) {
        report_out_of_range(bytes, start);
      }
      rows[i].data += block * rows[i].pitch;
    }
  }
}

void Codec::decode(const Tensors& outputs, std::int64_t first, std::int64_t count,
                   void* results) const {
  auto* bytes = static_cast<std::byte*>(results);
  std::vector<Rows> rows = rows_of(outputs_, outputs);
  for (std::int64_t start = first; start < first + count; start += kBlockRecords) {
    const std::int64_t block = std::min(kBlockRecords, first + count - start);
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      const Field& field = outputs_[i];
      copy_field(field, rows[i], {bytes + start * result_bytes_ + field.offset, result_bytes_},
                 block);
      rows[i].data += block * rows[i].pitch;
    }
  }
}

// Some record of the block that starts at `first` is out of range.
void Codec::report_out_of_range(const std::byte* records, std::int64_t first) const {
  for (std::int64_t record = first; record < first + kBlockRecords; ++record) {
    for (const Field& field : inputs_) {
      const std::byte* data = records + record * record_bytes_ + field.offset;
      const Tensor leaves =
          Tensor::borrow(field.type, {field.width()}, const_cast<std::byte*>(data));
      for (std::int64_t i = 0; i < field.width(); ++i) {
        const Wide value = wrapped(integer_at(leaves, i), field.type);
        if (field.range.contains({value, value})) continue;
        throw Error(absl::StatusCode::kOutOfRange,
                    absl::StrCat("record ", record, ": ", field.leaves[i], " is ", to_text(value),
                                 ", outside its range ", field.range.to_string()));
      }
    }
  }
  invalid("the records changed while they were being read");
}

Tensors allocate_fields(const std::vector<Field>& fields, std::int64_t count) {
  Tensors tensors;
  for (const Field& field : fields) {
    tensors[field.name] = host_tensor(field.type, {count, field.width()});
  }
  return tensors;
}

}  // namespace fuseline::records::detail
