// cuDNN's graphs of operations, and the plans that it makes of them.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backends/cuda/driver/cudnn.h"

namespace fuseline::cuda {

using CudnnObject = std::shared_ptr<void>;

struct CudnnTensor {
  CudnnObject descriptor;
  Extents shape;
};

class CudnnPlan {
 public:
  CudnnPlan(CudnnObject plan, std::vector<CudnnObject> parts)
      : parts_(std::move(parts)), plan_(std::move(plan)) {}

  // `arguments` are in the order in which the graph was given them.
  void enqueue(std::span<void* const> arguments, void* workspace, CUstream stream) const;

 private:
  std::vector<CudnnObject> parts_;
  CudnnObject plan_;
};

// Its arithmetic is in float32.
class CudnnGraph {
 public:
  // An argument on the device, aligned to 16 bytes.
  CudnnTensor argument(ElementType type, const Extents& shape, const Extents& strides);
  // An argument that is one float on the host.
  CudnnTensor scalar_argument(int rank);
  // A tensor that never reaches memory.
  CudnnTensor intermediate(const Extents& shape, cudnnDataType_t type = CUDNN_DATA_FLOAT);

  void matmul(const CudnnTensor& lhs, const CudnnTensor& rhs, const CudnnTensor& result);
  // The result has the shape of the first operand.
  CudnnTensor pointwise(cudnnPointwiseMode_t mode, std::initializer_list<CudnnTensor> operands,
                        cudnnDataType_t type = CUDNN_DATA_FLOAT);
  // The position of each element of `tensor` along `axis`.
  CudnnTensor positions(const CudnnTensor& tensor, std::int64_t axis);
  CudnnTensor reduce_rows(cudnnReduceTensorOp_t reduction, const CudnnTensor& tensor);

  // By the first engine that cuDNN recommends and that gives the same bits on every run, if any.
  std::optional<CudnnPlan> plan(std::int64_t most_workspace_bytes);

 private:
  CudnnTensor add_pointwise(cudnnPointwiseMode_t mode, std::initializer_list<CudnnTensor> operands,
                            cudnnDataType_t type, std::optional<std::int64_t> axis);
  CudnnObject keep(CudnnObject part) { return parts_.emplace_back(std::move(part)); }

  std::vector<CudnnObject> parts_;
  std::vector<cudnnBackendDescriptor_t> operations_;
  std::int64_t argument_count_ = 0;      // They take the ids from 1 up,
  std::int64_t intermediate_count_ = 0;  // and these take those from 1000.
};

}  // namespace fuseline::cuda
