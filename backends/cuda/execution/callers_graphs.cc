#include "backends/cuda/execution/callers_graphs.h"

#include <map>
#include <mutex>
#include <set>
#include <tuple>
#include <vector>

namespace fuseline::cuda {
namespace {

struct CallersGraph {
  std::weak_ptr<void> life;
  std::set<std::shared_ptr<void>> resources;
};

struct CallersGraphs {
  std::mutex mutex;
  std::map<std::uint64_t, CallersGraph> by_capture;
};

CallersGraphs& callers_graphs() {
  static auto* const graphs = new CallersGraphs;  // Static sessions may outlive it.
  return *graphs;
}

std::weak_ptr<void> watch_graph(CUgraph graph) {
  using Token = std::shared_ptr<void>;
  const Token token = std::make_shared<bool>();
  auto held = std::make_unique<Token>(token);
  CUuserObject object = nullptr;
  check(driver().cuUserObjectCreate(
            &object, held.get(), [](void* dropped) { delete static_cast<Token*>(dropped); }, 1,
            CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
        "watching a graph");
  std::ignore = held.release();
  const CUresult result = driver().cuGraphRetainUserObject(graph, object, 1, 0);
  driver().cuUserObjectRelease(object, 1);
  check(result, "watching a graph");
  return token;
}

// The mutex is held.
CallersGraph& callers_graph_of(const Lane& lane) {
  CallersGraph& graph = callers_graphs().by_capture[lane.id];
  if (graph.life.expired()) graph.life = watch_graph(lane.graph);
  return graph;
}

}  // namespace

std::weak_ptr<void> life_of_graph(const Lane& lane) {
  const std::scoped_lock lock(callers_graphs().mutex);
  return callers_graph_of(lane).life;
}

void keep_for_graph(const Lane& lane, std::shared_ptr<void> resource) {
  const std::scoped_lock lock(callers_graphs().mutex);
  callers_graph_of(lane).resources.insert(std::move(resource));
}

void release_for_dead_graphs() {
  if (is_gpu_lost_to_fork()) return;
  std::vector<CallersGraph> dead;  // Destroyed outside the lock, since that waits for the GPU.
  const std::scoped_lock lock(callers_graphs().mutex);
  auto& graphs = callers_graphs().by_capture;
  for (auto at = graphs.begin(); at != graphs.end();) {
    if (at->second.life.expired()) {
      dead.push_back(std::move(at->second));
      at = graphs.erase(at);
    } else {
      ++at;
    }
  }
}

}  // namespace fuseline::cuda
