#include "backends/cpu/rows/row_schedule.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "graph/host_tensor.h"
#include "ops/contract.h"
#include "ops/fused/planes.h"
#include "ops/movement.h"
#include "ops/source.h"

namespace fuseline::cpu {
namespace {

const Value* under_planes(const Value* value) {
  return value->defined_by<ToPlanes>() != nullptr ? value->source() : value;
}

Shape rows_of(const Value* value) { return {value->shape().begin(), value->shape().end() - 1}; }

// Whether `value` is a constant or an input of fixed shape, or the Transpose of such an input.
bool is_stored_matrix(const Value* value) {
  if (constant_of(value) != nullptr) return true;
  if (value->defined_by<Transpose>() != nullptr) value = value->source();
  return value->producer() == nullptr && is_static(value->shape());
}

bool is_only_a_matrix(const Value* value) {
  return !value->is_output() && std::ranges::all_of(value->users(), [&](const Node* user) {
    return user->as<Transpose>() != nullptr && value->producer() == nullptr
               ? is_only_a_matrix(user->result())
               : is_row_matmul(*user) && user->operand(0) != value;
  });
}

bool fits_rows(const Node& node) {
  if (node.as<Constant>() != nullptr) return true;
  if (node.operands().empty()) return false;
  const Value* x = node.operand(0);
  if (node.as<FromPlanes>() != nullptr) return x->producer() == nullptr;
  if (node.as<ToPlanes>() != nullptr) return node.result()->users().empty();
  if (is_elementwise(node) || node.as<Broadcast>() != nullptr) return true;
  if (node.as<Transpose>() != nullptr) return is_only_a_matrix(node.result());
  const bool is_matmul = is_row_matmul(node) && is_stored_matrix(node.operand(1));
  return (is_matmul || node.as<Normalize>() != nullptr || node.as<Softmax>() != nullptr) &&
         fits_float32(x->element()) && fits_float32(node.result()->element());
}

// The constant or the float32 input that `user` adds to every row of `matmul`, or null.
const Value* bias_added_by(const Node& user, const Value* matmul) {
  if (!is_pointwise(user.result(), PointwiseKind::kAdd)) return nullptr;
  const Value* bias = user.operand(user.operand(0) == matmul ? 1 : 0);
  const Dim& width = matmul->shape().back();
  const bool is_stored = constant_of(bias) != nullptr ||
                         (bias->producer() == nullptr && bias->element() == ElementType::kFloat32);
  return is_stored && element_count(bias->shape()) == width && bias->shape().back() == width
             ? bias
             : nullptr;
}

class RowScheduler {
 public:
  RowScheduler(const Graph& graph, const RowMatmuls& matmuls, const Sizes& sizes)
      : graph_(graph), matmuls_(matmuls), sizes_(sizes) {
    schedule_.rows = evaluate(rows_of(under_planes(graph.outputs()[0])), sizes);
  }

  RowSchedule schedule() && {
    for (const Value* input : graph_.inputs()) write_outputs(input);
    for (const Node* node : graph_.nodes()) {
      if (const auto matmul = matmuls_.find(node); matmul != matmuls_.end()) {
        add_dense_stage(&matmul->second, node->operand(0), matmul->second.result);
      } else if (const auto* normalize = node->as<Normalize>()) {
        add_dense_stage(*normalize, node->operand(0), node->result());
      } else if (const auto* softmax = node->as<Softmax>()) {
        add_dense_stage(*softmax, node->operand(0), node->result());
      }
      write_outputs(node->result());
    }
    return std::move(schedule_);
  }

 private:
  int add_array(RowSchedule::Array array) {
    schedule_.arrays.push_back(std::move(array));
    return static_cast<int>(schedule_.arrays.size()) - 1;
  }

  int add_buffer(const Value* value) {
    const std::int64_t width = value->shape().back().evaluate(sizes_);
    return add_array({ElementType::kFloat32, width, width == 1 ? 0 : 1, std::nullopt});
  }

  int add_tensor(const Value* value, int buffer, bool is_planes) {
    const Extents extents = evaluate(value->shape(), sizes_);
    Extents strides =
        dense_strides(is_planes ? evaluate(planes_shape(value->shape()), sizes_) : extents);
    if (is_planes) std::ranges::rotate(strides, strides.begin() + 1);
    for (std::size_t axis = 0; axis < extents.size(); ++axis) {
      if (extents[axis] == 1) strides[axis] = 0;
    }
    const std::int64_t channel_stride = strides.back();
    strides.pop_back();
    return add_array({value->element(), extents.back(), channel_stride,
                      Stream{buffer, size_of(value->element()), {0, std::move(strides)}}});
  }

  int add_output(std::size_t position) {
    const Value* output = graph_.outputs()[position];
    written_.insert(position);
    return add_tensor(under_planes(output), static_cast<int>(graph_.inputs().size() + position),
                      under_planes(output) != output);
  }

  // The array that holds `value`, if there is one without any work.
  std::optional<int> find(const Value* value) {
    if (const auto found = held_.find(value); found != held_.end()) return found->second;
    if (value->producer() == nullptr) {
      return held_[value] = add_tensor(value, value->index(), false);
    }
    if (value->defined_by<FromPlanes>() != nullptr) {
      return held_[value] = add_tensor(value, value->source()->index(), true);
    }
    const Tensor* constant = constant_of(value);
    if (constant == nullptr) return std::nullopt;
    const std::size_t buffer =
        graph_.inputs().size() + graph_.outputs().size() + schedule_.constants.size();
    schedule_.constants.push_back(*constant);
    return held_[value] = add_tensor(value, static_cast<int>(buffer), false);
  }

  [[nodiscard]] bool is_dense(const Value* value, int index) const {
    const RowSchedule::Array& array = schedule_.arrays[index];
    return !array.rows || (array.type == ElementType::kFloat32 && array.channel_stride == 1 &&
                           evaluate(rows_of(value), sizes_) == schedule_.rows);
  }

  // Where `value` is best written as dense float32: in an output, if it is one.
  int dense_home(const Value* value) {
    for (std::size_t i = 0; i < graph_.outputs().size(); ++i) {
      if (graph_.outputs()[i] == value && value->element() == ElementType::kFloat32 &&
          !written_.contains(i)) {
        return add_output(i);
      }
    }
    return add_buffer(value);
  }

  void add_dense_stage(decltype(RowSchedule::Stage::work) work, const Value* operand,
                       const Value* result) {
    std::optional<int> from = find(operand);
    if (!from || !is_dense(operand, *from)) {
      from = dense_home(operand);
      add_program(operand, *from);
      held_[operand] = *from;
    }
    held_[result] = dense_home(result);
    schedule_.stages.push_back({std::move(work), {*from, held_[result]}});
  }

  void write_outputs(const Value* value) {
    for (std::size_t i = 0; i < graph_.outputs().size(); ++i) {
      if (under_planes(graph_.outputs()[i]) != value || written_.contains(i)) continue;
      const int array = add_output(i);
      add_program(value, array);
      if (is_dense(value, array)) held_[value] = array;
    }
  }

  // Computes `root` from what is held, through elementwise ops.
  void add_program(const Value* root, int destination) {
    std::unordered_set<const Value*> needed = {root};
    std::vector<const Node*> cone;
    for (const Node* node : std::views::reverse(graph_.nodes())) {
      if (!needed.contains(node->result()) || find(node->result())) continue;
      cone.push_back(node);
      needed.insert(node->operands().begin(), node->operands().end());
    }

    TileProgram::Builder program;
    std::vector<int> arrays;
    std::unordered_map<const Value*, int> registers;
    const auto register_of = [&](const Value* value) {
      if (registers.contains(value)) return registers[value];
      if (scalar_of(value)) return registers[value] = program.constant(*constant_of(value));
      arrays.push_back(find(value).value_or(-1));
      return registers[value] = program.load(static_cast<int>(arrays.size()) - 1,
                                             schedule_.arrays.at(arrays.back()).type);
    };
    for (const Node* node : std::views::reverse(cone)) {
      std::vector<int> operands;
      for (const Value* operand : node->operands()) operands.push_back(register_of(operand));
      registers[node->result()] =
          is_elementwise(*node) ? program.apply(*node, operands) : operands[0];
    }
    const int result = register_of(root);
    program.store(static_cast<int>(arrays.size()), result, schedule_.arrays[destination].type);
    arrays.push_back(destination);
    schedule_.stages.push_back({std::move(program).build(), std::move(arrays)});
  }

  const Graph& graph_;
  const RowMatmuls& matmuls_;
  const Sizes& sizes_;
  RowSchedule schedule_;
  std::unordered_map<const Value*, int> held_;
  std::unordered_set<std::size_t> written_;
};

}  // namespace

bool works_by_rows(const Graph& graph) {
  const Value* first = under_planes(graph.outputs()[0]);
  const auto has_the_rows = [&](const Value* output) {
    const Value* value = under_planes(output);
    return value->rank() > 0 && first->rank() > 0 && rows_of(value) == rows_of(first);
  };
  return std::ranges::all_of(graph.outputs(), has_the_rows) &&
         std::ranges::all_of(graph.nodes(), [](const Node* node) { return fits_rows(*node); });
}

WeightMatrix RowMatmul::stored(std::byte* const* inputs) const {
  const std::int64_t columns = matrix->shape()[1].constant();
  const View view = matrix->producer() == nullptr
                        ? View{inputs[matrix->index()], columns}
                        : View{inputs[matrix->source()->index()], 1, depth()};
  return WeightMatrix::in_place(matrix->element(), view, depth(), columns);
}

RowMatmuls pack_row_matmuls(const Graph& graph) {
  RowMatmuls matmuls;
  for (const Node* node : graph.nodes()) {
    if (node->as<Contract>() == nullptr) continue;
    RowMatmul matmul = {.matrix = node->operand(1), .result = node->result()};
    if (const Tensor* weights = constant_of(matmul.matrix)) {
      const std::int64_t width = weights->shape()[1];
      matmul.packed.emplace(View{weights->data(), width}, matmul.depth(), width, weights->type());
    }
    if (matmul.result->has_one_use() && !matmul.result->is_output()) {
      const Node& user = *matmul.result->users()[0];
      if (const Value* bias = bias_added_by(user, matmul.result)) {
        if (const Tensor* constant = constant_of(bias)) {
          matmul.bias = as_float32(*constant);
        } else {
          matmul.bias_input = bias->index();
        }
        matmul.result = user.result();
      }
    }
    matmuls.emplace(node, std::move(matmul));
  }
  return matmuls;
}

std::vector<int> matrix_inputs(const Graph& graph) {
  std::vector<int> positions;
  for (const Value* input : graph.inputs()) {
    if (is_only_a_matrix(input)) positions.push_back(input->index());
  }
  return positions;
}

RowSchedule schedule_rows(const Graph& graph, const RowMatmuls& matmuls, const Sizes& sizes) {
  return RowScheduler(graph, matmuls, sizes).schedule();
}

}  // namespace fuseline::cpu
