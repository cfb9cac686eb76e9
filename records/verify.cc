#include "records/verify.h"

#include <algorithm>
#include <random>

#include "absl/strings/str_join.h"
#include "graph/host_tensor.h"

namespace fuseline::records::detail {
namespace {

constexpr std::int64_t kVerifiedAtOnce = 1 << 14;

// The leaves of one record. A signed one is sign-extended.
using LeafBits = std::vector<std::uint64_t>;

// Every record in turn, if there are few enough, and otherwise random ones.
class RecordSampler {
 public:
  RecordSampler(const std::vector<Field>& fields, std::int64_t count, std::uint64_t seed)
      : random_(seed) {
    Wide all = 1;
    for (const Field& field : fields) {
      for (std::int64_t i = 0; i < field.width(); ++i) {
        ranges_.push_back(field.range);
        if (all <= count) all *= field.range.high - field.range.low + 1;
      }
    }
    is_exhaustive_ = all <= count;
    count_ = is_exhaustive_ ? static_cast<std::int64_t>(all) : count;
  }

  [[nodiscard]] std::int64_t count() const { return count_; }

  LeafBits record(std::int64_t number) {
    LeafBits leaves;
    Wide digits = number;
    for (const Interval& range : ranges_) {
      const Wide size = range.high - range.low + 1;
      leaves.push_back(is_exhaustive_ ? range.low + digits % size : draw(range));
      digits /= size;
    }
    return leaves;
  }

 private:
  // Half are at or beside an end, or zero. That also makes leaves equal far more often than chance.
  Wide draw(const Interval& range) {
    const std::array<Wide, 8> edges = {
        range.low, range.low, range.low + 1, range.high - 1, range.high, range.high, 0, -1};
    const std::uint64_t choice = random_() % (2 * edges.size());
    if (choice < edges.size()) return std::clamp(edges[choice], range.low, range.high);
    return range.low + random_() % (range.high - range.low + 1);
  }

  std::vector<Interval> ranges_;
  std::mt19937_64 random_;
  bool is_exhaustive_;
  std::int64_t count_;
};

// Calls `visit(tensor, element, record, leaf)` for each leaf of each of `count` records.
template <class Visit>
void for_each_element(const std::vector<Field>& fields, const Tensors& tensors, std::int64_t count,
                      Visit visit) {
  for (std::size_t leaf = 0; const Field& field : fields) {
    const Tensor& tensor = tensors.at(field.name);
    for (std::int64_t i = 0; i < count * field.width(); ++i) {
      visit(tensor, i, i / field.width(), leaf + i % field.width());
    }
    leaf += field.width();
  }
}

// "name = value" for each leaf.
std::vector<std::string> describe_leaves(const std::vector<Field>& fields, const LeafBits& leaves) {
  std::vector<std::string> texts;
  for (const Field& field : fields) {
    for (const std::string& name : field.leaves) {
      texts.push_back(
          absl::StrCat(name, " = ", to_text(wrapped(leaves[texts.size()], field.type))));
    }
  }
  return texts;
}

void compare_record(const Compiled& function, const LeafBits& record, const LeafBits& actual) {
  const LeafBits expected = function.plain(record);
  if (actual == expected) return;
  const auto leaf = std::ranges::mismatch(actual, expected).in1 - actual.begin();
  const Codec& codec = *function.codec;
  throw Error(absl::StatusCode::kFailedPrecondition,
              absl::StrCat("the graph gives ", describe_leaves(codec.outputs(), actual)[leaf],
                           " and the function ", describe_leaves(codec.outputs(), expected)[leaf],
                           ", for ", absl::StrJoin(describe_leaves(codec.inputs(), record), ", ")));
}

}  // namespace

std::int64_t compare_with_function(const Compiled& function, const Session& session,
                                   std::int64_t count, std::uint64_t seed) {
  if (count < 0) invalid("cannot verify ", count, " records");
  const Codec& codec = *function.codec;
  RecordSampler sampler(codec.inputs(), count, seed);
  for (std::int64_t first = 0; first < sampler.count(); first += kVerifiedAtOnce) {
    const std::int64_t size = std::min(kVerifiedAtOnce, sampler.count() - first);
    std::vector<LeafBits> records(size);
    for (std::int64_t i = 0; i < size; ++i) records[i] = sampler.record(first + i);
    const Tensors inputs = allocate_fields(codec.inputs(), size);
    for_each_element(codec.inputs(), inputs, size,
                     [&](const Tensor& tensor, auto element, auto record, auto leaf) {
                       set_integer(tensor, element,
                                   static_cast<std::int64_t>(records[record][leaf]));
                     });

    const Tensors outputs = allocate_fields(codec.outputs(), size);
    if (const absl::Status status = session.run(inputs, outputs); !status.ok()) {
      throw Error(status.code(), std::string(status.message()));
    }
    std::vector<LeafBits> results(size);
    for_each_element(codec.outputs(), outputs, size,
                     [&](const Tensor& tensor, auto element, auto record, auto) {
                       results[record].push_back(integer_at(tensor, element));
                     });
    for (std::int64_t i = 0; i < size; ++i) compare_record(function, records[i], results[i]);
  }
  return sampler.count();
}

}  // namespace fuseline::records::detail
