#include "backends/cuda/driver/cudnn_graph.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "graph/host_tensor.h"

namespace fuseline::cuda {
namespace {

constexpr std::int64_t kFirstIntermediateId = 1000;

// The tag that cuDNN wants beside an attribute of each type.
template <class T>
constexpr cudnnBackendAttributeType_t kCudnnTag = CUDNN_TYPE_BACKEND_DESCRIPTOR;
template <>
constexpr auto kCudnnTag<bool> = CUDNN_TYPE_BOOLEAN;
template <>
constexpr auto kCudnnTag<std::int64_t> = CUDNN_TYPE_INT64;
template <>
constexpr auto kCudnnTag<cudnnHandle_t> = CUDNN_TYPE_HANDLE;
template <>
constexpr auto kCudnnTag<cudnnDataType_t> = CUDNN_TYPE_DATA_TYPE;
template <>
constexpr auto kCudnnTag<cudnnPointwiseMode_t> = CUDNN_TYPE_POINTWISE_MODE;
template <>
constexpr auto kCudnnTag<cudnnReduceTensorOp_t> = CUDNN_TYPE_REDUCTION_OPERATOR_TYPE;
template <>
constexpr auto kCudnnTag<cudnnBackendHeurMode_t> = CUDNN_TYPE_HEUR_MODE;

// An object whose attributes are being set.
class CudnnDraft {
 public:
  explicit CudnnDraft(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t created = nullptr;
    check(cudnn().cudnnBackendCreateDescriptor(type, &created));
    object_ = {created, cudnn().cudnnBackendDestroyDescriptor};
  }

  template <class T>
  CudnnDraft& set_all(cudnnBackendAttributeName_t name, std::span<const T> values,
                      cudnnBackendAttributeType_t tag = kCudnnTag<T>) {
    check(cudnn().cudnnBackendSetAttribute(object_.get(), name, tag, std::ssize(values),
                                           values.data()));
    return *this;
  }
  template <class T>
  CudnnDraft& set(cudnnBackendAttributeName_t name, T value) {
    return set_all<T>(name, {&value, 1});
  }
  CudnnDraft& set(cudnnBackendAttributeName_t name, const CudnnObject& object) {
    return set(name, object.get());
  }

  [[nodiscard]] const CudnnObject& unfinished() const { return object_; }
  [[nodiscard]] CudnnObject finish() const {
    check(cudnn().cudnnBackendFinalize(object_.get()));
    return object_;
  }
  // Null if cuDNN does not support what it describes.
  [[nodiscard]] CudnnObject finish_if_supported() const {
    const cudnnStatus_t status = cudnn().cudnnBackendFinalize(object_.get());
    if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED) return nullptr;
    check(status);
    return object_;
  }

 private:
  CudnnObject object_;
};

// Returns the part of `values` that was filled.
template <class T>
std::span<T> read_attribute(cudnnBackendDescriptor_t object, cudnnBackendAttributeName_t name,
                            std::span<T> values, cudnnBackendAttributeType_t tag = kCudnnTag<T>) {
  std::int64_t count = 0;
  check(cudnn().cudnnBackendGetAttribute(object, name, tag, std::ssize(values), &count,
                                         values.data()));
  return values.first(std::min(count, std::ssize(values)));
}

CudnnDraft draft_tensor(std::int64_t id, cudnnDataType_t type, const Extents& shape,
                        const Extents& strides) {
  return CudnnDraft(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, type)
      .set_all<std::int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS, shape)
      .set_all<std::int64_t>(CUDNN_ATTR_TENSOR_STRIDES, strides)
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, std::int64_t{16});
}

bool is_deterministic(cudnnBackendDescriptor_t configuration) {
  const CudnnDraft draft(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  cudnnBackendDescriptor_t engine = draft.unfinished().get();
  read_attribute(configuration, CUDNN_ATTR_ENGINECFG_ENGINE, std::span(&engine, 1));
  std::array<cudnnBackendNumericalNote_t, CUDNN_NUMERICAL_NOTE_TYPE_COUNT> notes = {};
  return std::ranges::count(
             read_attribute<cudnnBackendNumericalNote_t>(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                                         notes, CUDNN_TYPE_NUMERICAL_NOTE),
             CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) == 0;
}

std::int64_t workspace_bytes_of(const CudnnObject& plan) {
  std::int64_t bytes = 0;
  read_attribute(plan.get(), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, std::span(&bytes, 1));
  return bytes;
}

}  // namespace

void CudnnPlan::enqueue(std::span<void* const> arguments, void* workspace, CUstream stream) const {
  Extents ids(arguments.size());
  std::iota(ids.begin(), ids.end(), 1);
  const CudnnObject pointers =
      CudnnDraft(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
          .set_all<std::int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids)
          .set_all(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, arguments, CUDNN_TYPE_VOID_PTR)
          .set_all<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, {&workspace, 1}, CUDNN_TYPE_VOID_PTR)
          .finish();
  check(cudnn().cudnnBackendExecute(CudnnHandle(stream).get(), plan_.get(), pointers.get()));
}

CudnnTensor CudnnGraph::argument(ElementType type, const Extents& shape, const Extents& strides) {
  return {keep(draft_tensor(++argument_count_, cudnn_type(type), shape, strides).finish()), shape};
}

CudnnTensor CudnnGraph::scalar_argument(int rank) {
  const Extents ones(rank, 1);
  return {keep(draft_tensor(++argument_count_, CUDNN_DATA_FLOAT, ones, ones)
                   .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, true)
                   .finish()),
          ones};
}

CudnnTensor CudnnGraph::intermediate(const Extents& shape, cudnnDataType_t type) {
  const std::int64_t id = kFirstIntermediateId + intermediate_count_++;
  return {keep(draft_tensor(id, type, shape, dense_strides(shape))
                   .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, true)
                   .finish()),
          shape};
}

void CudnnGraph::matmul(const CudnnTensor& lhs, const CudnnTensor& rhs, const CudnnTensor& result) {
  const CudnnObject settings = keep(CudnnDraft(CUDNN_BACKEND_MATMUL_DESCRIPTOR)
                                        .set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_DATA_FLOAT)
                                        .finish());
  operations_.push_back(keep(CudnnDraft(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
                                 .set(CUDNN_ATTR_OPERATION_MATMUL_DESC, settings)
                                 .set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, lhs.descriptor)
                                 .set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, rhs.descriptor)
                                 .set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, result.descriptor)
                                 .finish())
                            .get());
}

CudnnTensor CudnnGraph::pointwise(cudnnPointwiseMode_t mode,
                                  std::initializer_list<CudnnTensor> operands,
                                  cudnnDataType_t type) {
  return add_pointwise(mode, operands, type, std::nullopt);
}

CudnnTensor CudnnGraph::positions(const CudnnTensor& tensor, std::int64_t axis) {
  return add_pointwise(CUDNN_POINTWISE_GEN_INDEX, {tensor}, CUDNN_DATA_INT32, axis);
}

CudnnTensor CudnnGraph::add_pointwise(cudnnPointwiseMode_t mode,
                                      std::initializer_list<CudnnTensor> operands,
                                      cudnnDataType_t type, std::optional<std::int64_t> axis) {
  constexpr std::array kOperandNames = {CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                                        CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                        CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
  CudnnDraft settings(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  settings.set(CUDNN_ATTR_POINTWISE_MODE, mode)
      .set(CUDNN_ATTR_POINTWISE_MATH_PREC, type == CUDNN_DATA_BOOLEAN ? type : CUDNN_DATA_FLOAT);
  if (axis) settings.set(CUDNN_ATTR_POINTWISE_AXIS, *axis);
  CudnnTensor result = intermediate(operands.begin()->shape, type);
  CudnnDraft operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  operation.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, keep(settings.finish()))
      .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result.descriptor);
  std::size_t place = 0;
  for (const CudnnTensor& operand : operands) {
    operation.set(kOperandNames.at(place++), operand.descriptor);
  }
  operations_.push_back(keep(operation.finish()).get());
  return result;
}

CudnnTensor CudnnGraph::reduce_rows(cudnnReduceTensorOp_t reduction, const CudnnTensor& tensor) {
  Extents shape = tensor.shape;
  shape.back() = 1;
  CudnnTensor result = intermediate(shape);
  const CudnnObject settings = keep(CudnnDraft(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
                                        .set(CUDNN_ATTR_REDUCTION_OPERATOR, reduction)
                                        .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_DATA_FLOAT)
                                        .finish());
  operations_.push_back(keep(CudnnDraft(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
                                 .set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, settings)
                                 .set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, tensor.descriptor)
                                 .set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, result.descriptor)
                                 .finish())
                            .get());
  return result;
}

std::optional<CudnnPlan> CudnnGraph::plan(std::int64_t most_workspace_bytes) {
  const CudnnHandle handle;
  const CudnnObject graph =
      keep(CudnnDraft(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
               .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle.get())
               .set_all<cudnnBackendDescriptor_t>(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations_)
               .finish_if_supported());
  if (graph == nullptr) return std::nullopt;
  const CudnnObject heuristics = CudnnDraft(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
                                     .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
                                     .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_HEUR_MODE_A)
                                     .finish_if_supported();
  if (heuristics == nullptr) return std::nullopt;

  std::array<cudnnBackendDescriptor_t, 8> configurations = {};
  for (cudnnBackendDescriptor_t& configuration : configurations) {
    configuration = keep(CudnnDraft(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).unfinished()).get();
  }
  for (cudnnBackendDescriptor_t configuration : read_attribute<cudnnBackendDescriptor_t>(
           heuristics.get(), CUDNN_ATTR_ENGINEHEUR_RESULTS, configurations)) {
    if (!is_deterministic(configuration)) continue;
    const CudnnObject plan = CudnnDraft(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
                                 .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, handle.get())
                                 .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration)
                                 .finish_if_supported();
    if (plan != nullptr && workspace_bytes_of(plan) <= most_workspace_bytes) {
      return CudnnPlan(plan, parts_);
    }
  }
  return std::nullopt;
}

}  // namespace fuseline::cuda
