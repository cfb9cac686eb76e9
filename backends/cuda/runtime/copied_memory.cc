#include "backends/cuda/runtime/copied_memory.h"

#include <algorithm>
#include <utility>

namespace fuseline::cuda {
namespace {

constexpr const char* kReadingGraph = "reading a graph";

// The driver never gives one twice. 0 if the address is not in an allocation.
std::uint64_t allocation_id(CUdeviceptr address) {
  std::uint64_t id = 0;
  const CUresult result =
      driver().cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, address);
  return result == CUDA_SUCCESS ? id : 0;
}

std::vector<CUgraphNode> graph_nodes(CUgraph graph) {
  std::size_t count = 0;
  check(driver().cuGraphGetNodes(graph, nullptr, &count), kReadingGraph);
  std::vector<CUgraphNode> nodes(count);
  if (count > 0) check(driver().cuGraphGetNodes(graph, nodes.data(), &count), kReadingGraph);
  return nodes;
}

}  // namespace

CopiedMemory::CopiedMemory(CUgraph graph) {
  for (CUgraphNode node : graph_nodes(graph)) {
    CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
    check(driver().cuGraphNodeGetType(node, &type), kReadingGraph);
    if (type == CU_GRAPH_NODE_TYPE_MEMCPY) {
      CUDA_MEMCPY3D copy;
      check(driver().cuGraphMemcpyNodeGetParams(node, &copy), kReadingGraph);
      if (copy.srcMemoryType != CU_MEMORYTYPE_HOST) add(copy.srcDevice);
      if (copy.dstMemoryType != CU_MEMORYTYPE_HOST) add(copy.dstDevice);
    } else if (type == CU_GRAPH_NODE_TYPE_MEMSET) {
      CUDA_MEMSET_NODE_PARAMS fill;
      check(driver().cuGraphMemsetNodeGetParams(node, &fill), kReadingGraph);
      add(fill.dst);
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

}  // namespace fuseline::cuda
