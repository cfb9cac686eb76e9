#include "runtime/compiled_graph.h"

#include <algorithm>
#include <utility>

#include "backends/device.h"
#include "runtime/large_weights.h"

namespace fuseline {
namespace {

// Serves a call that has tensors on the GPU with an executable that takes them only on the host.
void run_through_host(Executable& executable, const Call& call) {
  const Stream stream = call.stream.value_or(Stream());
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  for (const Tensor& input : call.inputs) {
    inputs.push_back(is_on_gpu(input) ? copy_of(input, Device::kCpu, stream) : input);
  }
  for (const Tensor& output : call.outputs) {
    outputs.push_back(allocate_tensor(output.type(), output.shape(), Device::kCpu));
  }
  executable.run({.sizes = call.sizes,
                  .inputs = inputs,
                  .outputs = outputs,
                  .held_bytes = call.held_bytes,
                  .random_key = call.random_key});
  for (std::size_t i = 0; i < outputs.size(); ++i) copy_tensor(outputs[i], call.outputs[i], stream);
}

}  // namespace

CompiledGraph compile_graph(Graph graph, const EngineOptions& options) {
  const PassOptions& passes = options.backend.passes;
  const auto shared = std::make_shared<Graph>(std::move(graph));
  std::vector<Tensor> weights = lift_large_weights(*shared, passes);
  std::vector<Remark> remarks = optimize(*shared, passes);
  if (passes.target.device == Device::kCuda) {
    restore_large_weights(*shared, std::exchange(weights, {}));  // To be uploaded.
  }
  return {shared, std::move(weights), std::move(remarks),
          options.reference ? make_reference_executable(shared)
                            : make_executable(shared, options.backend)};
}

void run_call(Executable& executable, Device device, const Call& call) {
  if (device == Device::kCpu && (std::ranges::any_of(call.inputs, is_on_gpu) ||
                                 std::ranges::any_of(call.outputs, is_on_gpu))) {
    run_through_host(executable, call);
  } else {
    executable.run(call);
  }
}

bool is_on_gpu(const Tensor& tensor) { return tensor.device() == Device::kCuda; }

}  // namespace fuseline
