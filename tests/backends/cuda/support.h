// What the tests of the CUDA run time share: a small model, and a caller's side of CUDA.
#pragma once

#include <gmock/gmock.h>

#include "backends/cuda/driver/driver.h"
#include "backends/device.h"
#include "graph/host_tensor.h"
#include "ops/builder.h"
#include "runtime/engine.h"
#include "tests/support/conformance.h"
#include "tools/conformance/compare.h"

namespace fuseline::cuda {

constexpr std::int64_t kRowWidth = 64;

// y = x + tanh(x W) W: several steps, an arena, and a late read of the input. From 128 rows on its
// products run on cuBLASLt.
inline Graph two_layer_graph() {
  Graph graph;
  Builder builder(graph);
  Value* x = graph.add_input("x", {ElementType::kFloat32, {Dim::symbol("n"), kRowWidth}});
  Value* weight =
      builder.constant(random_tensor(ElementType::kFloat32, {kRowWidth, kRowWidth}, 1, 0.1));
  Value* hidden = builder.pointwise(PointwiseKind::kTanh, {builder.project(x, weight)});
  graph.add_output("y", builder.add(x, builder.project(hidden, weight)));
  graph.tidy();
  return graph;
}

inline Engine strict_gpu_engine(const Graph& graph, std::int64_t memory_limit = 0) {
  return {source_of(graph),
          engine_options({.precision = Precision::kStrict, .memory_limit = memory_limit},
                         find_target(Device::kCuda))};
}

inline Tensor random_rows(std::int64_t rows, std::uint64_t seed = 0) {
  return random_tensor(ElementType::kFloat32, {rows, kRowWidth}, seed);
}

inline Tensor on_gpu(const Tensor& tensor) { return copy_of(tensor, Device::kCuda); }

inline void expect_two_layers(const Tensor& x, const Tensor& y) {
  Engine reference(source_of(two_layer_graph()), {.reference = true});
  EXPECT_EQ(compare({{"y", copy_of(y, Device::kCpu)}}, reference.run({{"x", x}}), {}).fault, "");
}

// What callers use and Fuseline does not.
struct CallersDriver {
  SharedLibrary library{"libcuda.so.1"};
  FUSELINE_IMPORT(cuCtxSynchronize);
  FUSELINE_IMPORT(cuLaunchHostFunc);
};

// Captures in the mode that forbids other threads the most, which is PyTorch's default.
template <class Work>
Owned<CUgraphExec> capture(CUstream stream, const Work& work) {
  check(driver().cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL),
        "beginning a capture");
  work();
  CUgraph graph = nullptr;
  check(driver().cuStreamEndCapture(stream, &graph), "ending a capture");
  CUgraphExec replay = nullptr;
  check(driver().cuGraphInstantiateWithFlags(&replay, Owned<CUgraph>(graph).get(), 0), "testing");
  return Owned<CUgraphExec>(replay);
}

inline void launch_and_wait(const Owned<CUgraphExec>& graph, CUstream stream) {
  check(driver().cuGraphLaunch(graph.get(), stream), "testing");
  wait_for(stream);
}

}  // namespace fuseline::cuda
