#include "backends/cuda/execution/launch_graph.h"

#include <algorithm>
#include <span>
#include <utility>

#include "graph/error.h"

namespace fuseline::cuda {
namespace {

constexpr const char* kBuildingGraph = "building a graph";

// The driver never gives one twice. 0 if the address is not in an allocation.
std::uint64_t allocation_id(CUdeviceptr address) {
  std::uint64_t id = 0;
  const CUresult result =
      driver().cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, address);
  return result == CUDA_SUCCESS ? id : 0;
}

}  // namespace

void CopiedMemory::add(CUdeviceptr address) {
  const std::uint64_t id = allocation_id(address);
  if (std::ranges::count(allocations_, id, &Allocation::id) == 0) {
    allocations_.push_back({address, id});
  }
}

bool CopiedMemory::refresh() {
  bool has_changed = false;
  for (auto& [address, id] : allocations_) {
    const std::uint64_t now = allocation_id(address);
    has_changed |= std::exchange(id, now) != now;
  }
  return has_changed;
}

GraphRecorder::GraphRecorder() {
  CUgraph graph = nullptr;
  check(driver().cuGraphCreate(&graph, 0), kBuildingGraph);
  graph_.reset(graph);
}

void GraphRecorder::add_kernel(const CUlaunchConfig& config, CUfunction function,
                               void** arguments) {
  const CUDA_KERNEL_NODE_PARAMS kernel = {.func = function,
                                          .gridDimX = config.gridDimX,
                                          .gridDimY = config.gridDimY,
                                          .gridDimZ = config.gridDimZ,
                                          .blockDimX = config.blockDimX,
                                          .blockDimY = config.blockDimY,
                                          .blockDimZ = config.blockDimZ,
                                          .sharedMemBytes = config.sharedMemBytes,
                                          .kernelParams = arguments};
  CUgraphNode node = nullptr;
  check(driver().cuGraphAddKernelNode(&node, graph_.get(), nullptr, 0, &kernel), kBuildingGraph);
  bool is_dependent_launch = false;
  for (const CUlaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      is_dependent_launch = true;  // In a graph this belongs to the edge.
    } else {
      check(driver().cuGraphKernelNodeSetAttribute(node, attribute.id, &attribute.value),
            kBuildingGraph);
    }
  }
  append(node, true, is_dependent_launch);
}

void GraphRecorder::add_copy(CUdeviceptr from, CUdeviceptr to, std::int64_t bytes) {
  if (bytes == 0) return;
  const CUDA_MEMCPY3D copy = {.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                              .srcDevice = from,
                              .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                              .dstDevice = to,
                              .WidthInBytes = static_cast<std::size_t>(bytes),
                              .Height = 1,
                              .Depth = 1};
  CUgraphNode node = nullptr;
  check(driver().cuGraphAddMemcpyNode(&node, graph_.get(), nullptr, 0, &copy, gpu().context),
        kBuildingGraph);
  append(node, false);
  copied_.add(from);
  copied_.add(to);
}

void GraphRecorder::add_fill(CUdeviceptr to, std::uint8_t value, std::int64_t bytes) {
  if (bytes == 0) return;
  const CUDA_MEMSET_NODE_PARAMS fill = {.dst = to,
                                        .value = value,
                                        .elementSize = 1,
                                        .width = static_cast<std::size_t>(bytes),
                                        .height = 1};
  CUgraphNode node = nullptr;
  check(driver().cuGraphAddMemsetNode(&node, graph_.get(), nullptr, 0, &fill, gpu().context),
        kBuildingGraph);
  append(node, false);
  copied_.add(to);
}

void GraphRecorder::append(CUgraphNode node, bool is_kernel, bool is_dependent_launch) {
  CUgraphEdgeData edge = {};
  if (is_dependent_launch && is_last_a_kernel_) {
    edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
    edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
  }
  if (last_ != nullptr) {
    check(driver().cuGraphAddDependencies_v2(graph_.get(), &last_, &node, &edge, 1),
          kBuildingGraph);
  }
  last_ = node;
  is_last_a_kernel_ = is_kernel;
}

Owned<CUgraphExec> GraphRecorder::instantiate() const {
  CUgraphExec executable = nullptr;
  check(driver().cuGraphInstantiateWithFlags(&executable, graph_.get(), 0), kBuildingGraph);
  return Owned<CUgraphExec>(executable);
}

bool LaunchGraph::launch(CUstream stream, Record record) {
  const std::scoped_lock lock(mutex_);
  if (copied_.refresh()) {
    graph_ = nullptr;
    launches_before_build_ = kWorthABuild;
  }
  if (graph_ == nullptr && launches_before_build_-- == 0) build(record);
  if (graph_ == nullptr) return false;
  check(driver().cuGraphLaunch(graph_.get(), stream), "launching a graph");
  return true;
}

// A graph only saves time, and the direct launch that follows reports any fault of the work itself.
void LaunchGraph::build(Record record) {
  try {
    GraphRecorder recorder;
    record(recorder);
    graph_ = recorder.instantiate();
    copied_ = recorder.copied();
  } catch (const Error&) {
    launches_before_build_ = kWorthABuild * kWorthABuild;
  }
}

}  // namespace fuseline::cuda
