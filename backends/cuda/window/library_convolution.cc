#include <array>
#include <span>

#include "backends/cuda/driver/cudnn.h"
#include "backends/cuda/execution/command.h"

namespace fuseline::cuda {
namespace {

std::vector<int> as_ints(const Extents& extents) { return {extents.begin(), extents.end()}; }

cudnnTensorFormat_t cudnn_format(const LibraryConvolution& convolution) {
  return convolution.channels_last ? CUDNN_TENSOR_NHWC : CUDNN_TENSOR_NCHW;
}

CudnnDescriptor<cudnnTensorDescriptor_t> describe_image(const LibraryConvolution& c,
                                                        const Extents& shape) {
  const Cudnn& api = cudnn();
  auto tensor =
      create_descriptor(api.cudnnCreateTensorDescriptor, api.cudnnDestroyTensorDescriptor);
  check(api.cudnnSetTensorNdDescriptorEx(tensor.get(), cudnn_format(c), cudnn_type(c.type),
                                         static_cast<int>(shape.size()), as_ints(shape).data()));
  return tensor;
}

CudnnDescriptor<cudnnFilterDescriptor_t> describe_filter(const LibraryConvolution& c,
                                                         const Extents& shape) {
  const Cudnn& api = cudnn();
  auto filter =
      create_descriptor(api.cudnnCreateFilterDescriptor, api.cudnnDestroyFilterDescriptor);
  check(api.cudnnSetFilterNdDescriptor(filter.get(), cudnn_type(c.type), cudnn_format(c),
                                       static_cast<int>(shape.size()), as_ints(shape).data()));
  return filter;
}

// cuDNN's default allows TF32.
cudnnMathType_t allowed_math(const LibraryConvolution& convolution) {
  return convolution.tf32 || is_half(convolution.type) ? CUDNN_TENSOR_OP_MATH : CUDNN_FMA_MATH;
}

CudnnDescriptor<cudnnConvolutionDescriptor_t> describe_windows(
    const LibraryConvolution& convolution) {
  std::vector<int> pads;
  std::vector<int> strides;
  std::vector<int> dilations;
  for (const Window& window : convolution.op.windows) {
    pads.push_back(static_cast<int>(window.pad_before));
    strides.push_back(static_cast<int>(window.stride));
    dilations.push_back(static_cast<int>(window.dilation));
  }
  const Cudnn& api = cudnn();
  auto windows = create_descriptor(api.cudnnCreateConvolutionDescriptor,
                                   api.cudnnDestroyConvolutionDescriptor);
  check(api.cudnnSetConvolutionNdDescriptor(windows.get(), static_cast<int>(pads.size()),
                                            pads.data(), strides.data(), dilations.data(),
                                            CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
  check(api.cudnnSetConvolutionGroupCount(windows.get(), static_cast<int>(convolution.op.groups)));
  check(api.cudnnSetConvolutionMathType(windows.get(), allowed_math(convolution)));
  return windows;
}

// The FFT and Winograd algorithms lose precision, and spread a NaN beyond its windows.
bool sums_directly(cudnnConvolutionFwdAlgo_t algorithm) {
  return algorithm <= CUDNN_CONVOLUTION_FWD_ALGO_DIRECT;
}
bool sums_directly(cudnnConvolutionBwdDataAlgo_t algorithm) {
  return algorithm <= CUDNN_CONVOLUTION_BWD_DATA_ALGO_1;
}

// The first acceptable one of what `list` ranks. Those that repeat their bits come first.
template <class Candidate, class List>
auto choose_cudnn_algorithm(const LibraryConvolution& convolution, List list) {
  std::array<Candidate, 16> candidates = {};
  int count = 0;
  check(list(CudnnHandle().get(), static_cast<int>(candidates.size()), &count, candidates.data()));
  for (const auto determinism : {CUDNN_DETERMINISTIC, CUDNN_NON_DETERMINISTIC}) {
    for (const Candidate& candidate : std::span(candidates).first(count)) {
      if (candidate.status == CUDNN_STATUS_SUCCESS && candidate.determinism == determinism &&
          sums_directly(candidate.algo) && candidate.memory <= convolution.workspace_bytes) {
        return candidate.algo;
      }
    }
  }
  unsupported("cuDNN has no kernel that convolves ", to_string(convolution.input_shape), " with ",
              to_string(convolution.weight_shape));
}

constexpr float kConvolutionAlpha = 1;
constexpr float kConvolutionBeta = 0;

}  // namespace

// A transposed convolution is the gradient of a plain one, with the images in each other's place.
Command prepare(const LibraryConvolution& convolution, const Preparation& /*preparation*/) {
  const LibraryConvolution& c = convolution;
  const auto input = describe_image(c, c.input_shape);
  const auto result = describe_image(c, c.result_shape);
  const auto filter = describe_filter(c, c.weight_shape);
  const auto windows = describe_windows(c);

  if (c.op.transposed) {
    const auto algorithm = choose_cudnn_algorithm<cudnnConvolutionBwdDataAlgoPerf_t>(
        c, [&](cudnnHandle_t handle, auto... found) {
          return cudnn().cudnnGetConvolutionBackwardDataAlgorithm_v7(
              handle, filter.get(), input.get(), windows.get(), result.get(), found...);
        });
    return [=, &c](const Queue& queue) {
      const Addresses& at = queue.addresses;
      check(cudnn().cudnnConvolutionBackwardData(
          CudnnHandle(queue.stream).get(), &kConvolutionAlpha, filter.get(), at.pointer(c.weights),
          input.get(), at.pointer(c.input), windows.get(), algorithm, at.pointer(c.workspace),
          c.workspace_bytes, &kConvolutionBeta, result.get(), at.pointer(c.result)));
    };
  }
  const auto algorithm = choose_cudnn_algorithm<cudnnConvolutionFwdAlgoPerf_t>(
      c, [&](cudnnHandle_t handle, auto... found) {
        return cudnn().cudnnGetConvolutionForwardAlgorithm_v7(
            handle, input.get(), filter.get(), windows.get(), result.get(), found...);
      });
  return [=, &c](const Queue& queue) {
    const Addresses& at = queue.addresses;
    check(cudnn().cudnnConvolutionForward(
        CudnnHandle(queue.stream).get(), &kConvolutionAlpha, input.get(), at.pointer(c.input),
        filter.get(), at.pointer(c.weights), windows.get(), algorithm, at.pointer(c.workspace),
        c.workspace_bytes, &kConvolutionBeta, result.get(), at.pointer(c.result)));
  };
}

}  // namespace fuseline::cuda
