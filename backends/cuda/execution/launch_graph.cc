#include "backends/cuda/execution/launch_graph.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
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

// Drivers have these from CUDA 12.5 on.
struct GreenContexts {
  const SharedLibrary& library = driver().library;
  FUSELINE_IMPORT(cuDevResourceGenerateDesc);
  FUSELINE_IMPORT(cuDeviceGetDevResource);
  FUSELINE_IMPORT(cuGreenCtxCreate);
  FUSELINE_IMPORT(cuGreenCtxStreamCreate);
};

// Its context has all of the GPU's processors, and takes a millisecond and 4 MiB to make.
CUstream create_green_stream() {
  const GreenContexts api;
  CUdevResource processors = {};
  check(api.cuDeviceGetDevResource(gpu().device, &processors, CU_DEV_RESOURCE_TYPE_SM),
        kBuildingGraph);
  CUdevResourceDesc description = nullptr;
  check(api.cuDevResourceGenerateDesc(&description, &processors, 1), kBuildingGraph);
  CUgreenCtx context = nullptr;
  check(api.cuGreenCtxCreate(&context, description, gpu().device, CU_GREEN_CTX_DEFAULT_STREAM),
        kBuildingGraph);
  CUstream stream = nullptr;
  check(api.cuGreenCtxStreamCreate(&stream, context, CU_STREAM_NON_BLOCKING, 0), kBuildingGraph);
  return stream;
}

struct CaptureStream {
  CUstream handle = create_green_stream();
  std::mutex mutex;
};

CaptureStream& capture_stream() {
  return per_gpu(gpu().device, [] { return CaptureStream(); });
}

Owned<CUgraph> capture_graph(LaunchGraph::Record record) {
  const std::scoped_lock lock(capture_stream().mutex);
  CUstream handle = capture_stream().handle;
  check(driver().cuStreamBeginCapture(handle, CU_STREAM_CAPTURE_MODE_RELAXED), kBuildingGraph);
  CUgraph graph = nullptr;
  absl::Cleanup abandon = [&] {
    if (driver().cuStreamEndCapture(handle, &graph) == CUDA_SUCCESS) Release()(graph);
  };
  record(handle);
  std::move(abandon).Cancel();
  check(driver().cuStreamEndCapture(handle, &graph), kBuildingGraph);
  return Owned<CUgraph>(graph);
}

std::vector<CUgraphNode> nodes_of(CUgraph graph) {
  std::size_t count = 0;
  check(driver().cuGraphGetNodes(graph, nullptr, &count), kBuildingGraph);
  std::vector<CUgraphNode> nodes(count);
  if (count > 0) check(driver().cuGraphGetNodes(graph, nodes.data(), &count), kBuildingGraph);
  return nodes;
}

}  // namespace

// Without one, building a graph fails too, and the work is launched directly.
void open_capture_stream() {
  try {
    capture_stream();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

CopiedMemory::CopiedMemory(CUgraph graph) {
  for (CUgraphNode node : nodes_of(graph)) {
    CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
    check(driver().cuGraphNodeGetType(node, &type), kBuildingGraph);
    if (type == CU_GRAPH_NODE_TYPE_MEMSET) {
      CUDA_MEMSET_NODE_PARAMS fill = {};
      check(driver().cuGraphMemsetNodeGetParams(node, &fill), kBuildingGraph);
      add(fill.dst);
    } else if (type == CU_GRAPH_NODE_TYPE_MEMCPY) {
      CUDA_MEMCPY3D copy = {};  // NOLINT(*-invalid-enum-default-initialization): it is filled in.
      check(driver().cuGraphMemcpyNodeGetParams(node, &copy), kBuildingGraph);
      add(copy.srcMemoryType == CU_MEMORYTYPE_HOST ? address_of(copy.srcHost) : copy.srcDevice);
      add(copy.dstMemoryType == CU_MEMORYTYPE_HOST ? address_of(copy.dstHost) : copy.dstDevice);
    }
  }
}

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
    const Owned<CUgraph> graph = capture_graph(record);
    copied_ = CopiedMemory(graph.get());
    CUgraphExec executable = nullptr;
    check(driver().cuGraphInstantiateWithFlags(&executable, graph.get(), 0), kBuildingGraph);
    graph_.reset(executable);
  } catch (const Error&) {
    launches_before_build_ = kWorthABuild * kWorthABuild;
  }
}

}  // namespace fuseline::cuda
