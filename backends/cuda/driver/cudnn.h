// cuDNN, opened on first use. Opening it is slow, so only a plan that calls it does.
#pragma once

#include <cudnn.h>

#include <memory>
#include <mutex>
#include <type_traits>

#include "backends/cuda/driver/driver.h"
#include "graph/type.h"

namespace fuseline::cuda {

struct Cudnn {
  SharedLibrary library{absl::StrCat("libcudnn.so.", CUDNN_MAJOR)};
  FUSELINE_IMPORT(cudnnBackendCreateDescriptor);
  FUSELINE_IMPORT(cudnnBackendDestroyDescriptor);
  FUSELINE_IMPORT(cudnnBackendExecute);
  FUSELINE_IMPORT(cudnnBackendFinalize);
  FUSELINE_IMPORT(cudnnBackendGetAttribute);
  FUSELINE_IMPORT(cudnnBackendSetAttribute);
  FUSELINE_IMPORT(cudnnConvolutionBackwardData);
  FUSELINE_IMPORT(cudnnConvolutionForward);
  FUSELINE_IMPORT(cudnnCreate);
  FUSELINE_IMPORT(cudnnCreateConvolutionDescriptor);
  FUSELINE_IMPORT(cudnnCreateFilterDescriptor);
  FUSELINE_IMPORT(cudnnCreateTensorDescriptor);
  FUSELINE_IMPORT(cudnnDestroyConvolutionDescriptor);
  FUSELINE_IMPORT(cudnnDestroyFilterDescriptor);
  FUSELINE_IMPORT(cudnnDestroyTensorDescriptor);
  FUSELINE_IMPORT(cudnnGetConvolutionBackwardDataAlgorithm_v7);
  FUSELINE_IMPORT(cudnnGetConvolutionForwardAlgorithm_v7);
  FUSELINE_IMPORT(cudnnGetErrorString);
  FUSELINE_IMPORT(cudnnSetConvolutionGroupCount);
  FUSELINE_IMPORT(cudnnSetConvolutionMathType);
  FUSELINE_IMPORT(cudnnSetConvolutionNdDescriptor);
  FUSELINE_IMPORT(cudnnSetFilterNdDescriptor);
  FUSELINE_IMPORT(cudnnSetStream);
  FUSELINE_IMPORT(cudnnSetTensorNdDescriptorEx);
};

// Throws kUnavailable if cuDNN is not installed.
const Cudnn& cudnn();
bool has_cudnn();

void check(cudnnStatus_t status);

cudnnDataType_t cudnn_type(ElementType type);

// The GPU's handle, set to `stream`. One thread has it at a time.
class CudnnHandle {
 public:
  explicit CudnnHandle(CUstream stream = CU_STREAM_PER_THREAD);

  [[nodiscard]] cudnnHandle_t get() const { return handle_; }

 private:
  std::unique_lock<std::mutex> lock_;
  cudnnHandle_t handle_;
};

template <class Descriptor>
using CudnnDescriptor = std::shared_ptr<std::remove_pointer_t<Descriptor>>;

template <class Descriptor>
CudnnDescriptor<Descriptor> create_descriptor(cudnnStatus_t (*create)(Descriptor*),
                                              cudnnStatus_t (*destroy)(Descriptor)) {
  Descriptor descriptor = nullptr;
  check(create(&descriptor));
  return {descriptor, destroy};
}

}  // namespace fuseline::cuda
