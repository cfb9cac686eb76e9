#include "backends/cuda/weights/job_source.h"

#include <algorithm>
#include <limits>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/substitute.h"
#include "backends/cuda/codegen/emitter.h"
#include "backends/cuda/codegen/expression.h"
#include "ops/contract.h"
#include "ops/index_map.h"
#include "ops/movement.h"
#include "ops/pointwise.h"
#include "ops/reduction.h"
#include "ops/source.h"

namespace fuseline::cuda {
namespace {

Extents fixed_extents(const Value* value) { return evaluate(value->shape(), {}); }
std::int64_t fixed_size(const Value* value) { return element_count(fixed_extents(value)); }

// The offset, under `strides`, of the element of `extents` that `index` counts to.
std::string strided_index(const char* index, const Extents& extents, const Extents& strides) {
  const Extents dense = dense_strides(extents);
  std::string text;
  bool is_dense = true;
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    if (extents[axis] == 1) continue;
    is_dense &= strides[axis] == dense[axis];
    if (strides[axis] == 0) continue;
    absl::SubstituteAndAppend(&text, "$0$1 / $2 % $3 * $4", text.empty() ? "" : " + ", index,
                              dense[axis], extents[axis], strides[axis]);
  }
  if (text.empty()) return "0";
  return is_dense ? index : text;
}

// Each value of a formula becomes a function from the index of an element to that element.
class PackJobWriter {
 public:
  explicit PackJobWriter(const PackJob& job) : job_(job) {}

  JobSource write() && {
    std::string stores;
    for (int pointer = 1; const Arrangement& arrangement : job_) {
      const auto table = std::ssize(source_.offsets);
      for (const Offsets* offsets : {&arrangement.lines, &arrangement.elements}) {
        source_.offsets.insert(source_.offsets.end(), offsets->begin(), offsets->end());
      }
      absl::SubstituteAndAppend(
          &stores,
          "    place_line<$0, $1, $2, $3>(\n"
          "        p[$4], offsets[$5 + placed], offsets + $6, placed == line,\n"
          "        [&](unsigned k) { return $7; });\n",
          storage_type_name(arrangement.type), arrangement.elements.size(), arrangement.length,
          arrangement.is_swizzled, pointer++, table, table + arrangement.lines.size(),
          element_of_line(arrangement.weight, arrangement));
    }
    source_.members =
        absl::Substitute(R"(  static constexpr int kLines = $0, kPointers = $1;
  void* const* p;

$2
  __device__ void pack(unsigned placed) const {
    const int* offsets = static_cast<const int*>(p[0]);
    const unsigned line = min(placed, $3U);
$4$5  }
)",
                         job_.front().lines.size(), 1 + job_.size() + source_.sources.size(),
                         functions_, job_.front().weight_lines() - 1, line_values_, stores);
    return std::move(source_);
  }

 private:
  // Whether `value`, broadcast to the arrangement's weight, is the same all along each line.
  static bool is_per_line(const Value* value, const Arrangement& arrangement) {
    const std::int64_t size = fixed_size(value);
    if (size == 1 || arrangement.length == 1) return true;
    const Dim& last = arrangement.weight->shape().back();
    return size == arrangement.weight_lines() &&
           (arrangement.by_columns ? last == size && value->shape().back() == size
                                   : last == arrangement.length && value->shape().back() == 1);
  }

  // Element k of the line. What is the same along it is computed ahead, by the whole warp.
  std::string element_of_line(const Value* value, const Arrangement& arrangement) {
    if (const auto found = line_names_.find(value); found != line_names_.end()) {
      return found->second;
    }
    const auto is_whole = [&](const Value* x) { return x->shape() == arrangement.weight->shape(); };
    const auto is_simple = [&](const Value* x) {
      const std::int64_t size = fixed_size(x);
      return is_whole(x) ||
             ((size == 1 || size == arrangement.weight_lines()) && is_per_line(x, arrangement));
    };
    const Node* node = value->producer();
    if (is_whole(value) && node != nullptr && is_elementwise(*node) &&
        std::ranges::all_of(node->operands(), is_simple)) {
      std::vector<std::string> operands;
      for (const Value* operand : node->operands()) {
        operands.push_back(element_of_line(operand, arrangement));
      }
      return emit_op(*node, operands, Precision::kStrict);
    }
    if (!is_per_line(value, arrangement)) {
      return call(value, "false",
                  arrangement.by_columns
                      ? absl::StrCat("k * ", arrangement.weight_lines(), " + line")
                      : absl::StrCat("line * ", arrangement.length, " + k"));
    }
    std::string name = absl::StrCat("of_line", line_names_.size());
    absl::StrAppend(&line_values_, "    const auto ", name, " = ",
                    call(value, "true", fixed_size(value) == 1 ? "0" : "line"), ";\n");
    return line_names_[value] = std::move(name);
  }

  // `is_uniform` says whether all lanes of the warp ask for the same element.
  std::string call(const Value* value, const char* is_uniform, const std::string& index) {
    if (scalar_of(value)) return literal(*constant_of(value));
    if (!numbers_.contains(value)) {
      if (fixed_size(value) > std::numeric_limits<std::int32_t>::max()) {
        unsupported("the weight ", value->type().to_string(), " is too large to pack");
      }
      const std::string body = function_body(value);
      numbers_.emplace(value, numbers_.size());
      absl::SubstituteAndAppend(
          &functions_, "  template <bool kUniform>\n  __device__ $0 v$1(unsigned i) const { $2 }\n",
          compute_type_name(value->element()), numbers_[value], body);
    }
    return absl::Substitute("v$0<$1>($2)", numbers_[value], is_uniform, index);
  }

  std::string function_body(const Value* value) {
    const Node* node = value->producer();
    if (node == nullptr || constant_of(value) != nullptr) {
      source_.sources.push_back(value);
      return absl::Substitute("return widen(static_cast<const $0*>(p[$1])[i]);",
                              storage_type_name(value->element()),
                              job_.size() + source_.sources.size());
    }
    if (const auto* concat = node->as<Concat>()) return joined(*node, concat->axis);
    return absl::StrCat("return ", expression(*node), ";");
  }

  std::string expression(const Node& node) {
    const Extents extents = fixed_extents(node.result());
    const Value* x = node.operand(0);
    if (node.as<Reshape>() != nullptr) return call(x, "kUniform", "i");
    if (const auto* reduce = node.as<Reduce>()) {
      const Extents strides = dense_strides(fixed_extents(x));
      Extents reduced(extents.size(), 1);
      for (const int axis : reduce->axes) reduced[axis] = x->shape()[axis].constant();
      const std::string index = absl::StrCat(strided_index("i", extents, strides), " + ",
                                             strided_index("k", reduced, strides));
      return total(reduce->kind, element_count(reduced), call(x, "false", index));
    }
    if (node.as<Contract>() != nullptr) {
      const std::string factor = call(x, "false", "k");
      const std::string index = absl::StrCat("k * ", extents[0], " + i");
      return total(ReduceKind::kSum, fixed_size(x),
                   absl::StrCat(factor, " * ", call(node.operand(1), "false", index)));
    }
    std::vector<std::string> operands;
    IndexSpace space(node.result()->shape());
    for (int i = 0; i < std::ssize(node.operands()); ++i) {
      const Affine offset = space.of_operand(node, i, space.identity()).offset;
      const std::string index = strided_index("i", extents, evaluate(space.strides_of(offset), {}));
      operands.push_back(
          call(node.operand(i), "kUniform", absl::StrCat(offset.start.constant(), " + ", index)));
    }
    if (only_moves(node)) return operands[0];
    // Every scale is such a power, and `pow` would be most of a job's work.
    if (is_pointwise(node.result(), PointwiseKind::kPow) && scalar_of(x) == 2) {
      return absl::StrCat("exp2(", operands[1], ")");
    }
    return emit_op(node, operands, Precision::kStrict);
  }

  static std::string total(ReduceKind kind, std::int64_t count, const std::string& term) {
    return absl::Substitute("total<$0, $1, kUniform>([&](unsigned k) { return $2; })",
                            kind == ReduceKind::kMax ? "Largest" : "Summed", count, term);
  }

  std::string joined(const Node& node, int axis) {
    const auto run_of = [&](const Value* value) {
      return element_count(std::span(value->shape()).subspan(axis)).constant();
    };
    const std::int64_t pitch = run_of(node.result());
    std::string text;
    std::int64_t start = 0;
    for (const Value* part : node.operands()) {
      const std::int64_t run = run_of(part);
      if (run == 0) continue;
      const std::string index = absl::Substitute("i / $0 * $1 + i % $0 - $2", pitch, run, start);
      start += run;
      if (start < pitch) absl::SubstituteAndAppend(&text, "if (i % $0 < $1) ", pitch, start);
      absl::StrAppend(&text, "return ", call(part, "kUniform", index), "; ");
    }
    return text;
  }

  const PackJob& job_;
  JobSource source_;
  absl::flat_hash_map<const Value*, std::size_t> numbers_;
  absl::flat_hash_map<const Value*, std::string> line_names_;
  std::string functions_;
  std::string line_values_;
};

}  // namespace

JobSource write_pack_job(const PackJob& job) { return PackJobWriter(job).write(); }

}  // namespace fuseline::cuda
