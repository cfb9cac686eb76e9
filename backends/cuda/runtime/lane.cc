#include "backends/cuda/runtime/lane.h"

#include "graph/error.h"

namespace fuseline::cuda {

Lane Lane::of(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t capture = 0;
  CUgraph graph = nullptr;
  check(driver().cuStreamGetCaptureInfo_v3(stream, &status, &capture, &graph, nullptr, nullptr,
                                           nullptr),
        "examining the stream");
  if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) return {stream, capture, graph};
  if (status != CU_STREAM_CAPTURE_STATUS_NONE) invalid("the stream's capture has already failed");
  unsigned long long id = 0;  // NOLINT(google-runtime-int): the driver's type.
  check(driver().cuStreamGetId(stream, &id), "examining the stream");
  return {stream, id};
}

std::weak_ptr<void> Lane::watch_graph() const {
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

}  // namespace fuseline::cuda
