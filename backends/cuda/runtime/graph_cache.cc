#include "backends/cuda/runtime/graph_cache.h"

#include <array>

namespace fuseline::cuda {
namespace {

// Null if the capture was broken.
Owned<CUgraph> end_capture(CUstream stream) {
  CUgraph graph = nullptr;
  return Owned<CUgraph>(driver().cuStreamEndCapture(stream, &graph) == CUDA_SUCCESS ? graph
                                                                                    : nullptr);
}

template <class Words>
void append_words(std::string& key, const Words& words) {
  key.append(reinterpret_cast<const char*>(std::data(words)),
             words.size() * sizeof(*words.begin()));
}

}  // namespace

GraphCache::Key GraphCache::key(std::initializer_list<std::int64_t> work,
                                const Addresses& addresses) {
  Key key;
  key.reserve(sizeof(CUdeviceptr) *
              (1 + work.size() + addresses.inputs.size() + addresses.outputs.size()));
  append_words(key, work);
  append_words(key, std::array{address_of(addresses.alarm)});
  append_words(key, addresses.inputs);
  append_words(key, addresses.outputs);
  return key;
}

void GraphCache::launch(const Key& key, CUstream stream, const Enqueue& enqueue) {
  const auto* found = entries_.find(key);
  if (found == nullptr) {
    enqueue(stream);
    entries_.insert(key, std::make_unique<Entry>());
    return;
  }
  Entry& entry = **found;
  if (entry.copied.refresh()) {
    entry.graph = nullptr;
  } else if (entry.graph == nullptr) {
    entry = capture(enqueue);
  }
  if (entry.graph == nullptr) {
    enqueue(stream);
  } else {
    check(driver().cuGraphLaunch(entry.graph.get(), stream), "launching a graph");
  }
}

// Empty if there is no room for the graph, or if another thread broke the capture by waiting for
// the whole device. The direct launch that follows reports any fault of the work itself.
GraphCache::Entry GraphCache::capture(const Enqueue& enqueue) {
  if (capture_stream_ == nullptr) capture_stream_ = create_stream();
  CUstream stream = capture_stream_.get();
  check(driver().cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED), "capturing a graph");
  try {
    enqueue(stream);
  } catch (const std::exception&) {
    end_capture(stream);
    return {};
  }
  const Owned<CUgraph> graph = end_capture(stream);
  if (graph == nullptr) return {};
  CUgraphExec executable = nullptr;
  const CUresult result = driver().cuGraphInstantiateWithFlags(&executable, graph.get(), 0);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return {};
  check(result, "instantiating a graph");
  return {Owned<CUgraphExec>(executable), CopiedMemory(graph.get())};
}

}  // namespace fuseline::cuda
