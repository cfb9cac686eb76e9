#include "backends/cuda/driver/cudnn.h"

namespace fuseline::cuda {
namespace {

std::mutex& cudnn_mutex() {
  static std::mutex mutex;
  return mutex;
}

// It lasts as long as the context.
cudnnHandle_t gpu_cudnn_handle() {
  return per_gpu(gpu().device, [] {
    cudnnHandle_t created = nullptr;
    check(cudnn().cudnnCreate(&created));
    return created;
  });
}

}  // namespace

const Cudnn& cudnn() {
  static const Cudnn api;
  return api;
}

bool has_cudnn() {
  try {
    cudnn();
    return true;
  } catch (const Error&) {
    return false;
  }
}

void check(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  if (status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED) {
    exhausted("cuDNN ran out of memory");
  }
  internal_error("cuDNN: ", cudnn().cudnnGetErrorString(status));
}

cudnnDataType_t cudnn_type(ElementType type) {
  if (type == ElementType::kFloat16) return CUDNN_DATA_HALF;
  if (type == ElementType::kBFloat16) return CUDNN_DATA_BFLOAT16;
  return type == ElementType::kFloat32 ? CUDNN_DATA_FLOAT : CUDNN_DATA_DOUBLE;
}

CudnnHandle::CudnnHandle(CUstream stream) : lock_(cudnn_mutex()), handle_(gpu_cudnn_handle()) {
  check(cudnn().cudnnSetStream(handle_, stream));
}

}  // namespace fuseline::cuda
