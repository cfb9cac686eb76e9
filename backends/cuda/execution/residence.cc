#include <array>

#include "backends/cuda/execution/invocation.h"

namespace fuseline::cuda {
namespace {

void require_tensor_on(CUdevice device, const Tensor& tensor, const std::string& name) {
  std::array attributes = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                           CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  unsigned type = 0;  // Stays so for memory that CUDA does not know.
  unsigned is_managed = 0;
  int ordinal = 0;
  std::array<void*, 3> values = {&type, &is_managed, &ordinal};
  check(driver().cuPointerGetAttributes(attributes.size(), attributes.data(), values.data(),
                                        address_of(tensor.data())),
        "examining a tensor");
  if (type == 0) {
    invalid("tensor '", name, "' is marked as on the GPU, but the GPU cannot reach its data");
  }
  if (type == CU_MEMORYTYPE_DEVICE && is_managed == 0 && ordinal != device) {
    invalid("tensor '", name, "' is on GPU ", ordinal, ", but the session runs on GPU ", device);
  }
}

}  // namespace

void require_tensors_on(CUdevice device, const Graph& graph, const Call& call) {
  for (const auto& [tensors, names] : {std::pair(call.inputs, &graph.input_names()),
                                       std::pair(call.outputs, &graph.output_names())}) {
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].device() != Device::kCuda || tensors[i].size() == 0) continue;
      require_tensor_on(device, tensors[i], (*names)[i]);
      if (call.allocate) return;
    }
  }
}

}  // namespace fuseline::cuda
