#include "backends/cuda/execution/lane.h"

#include "graph/error.h"

namespace fuseline::cuda {

Lane Lane::of(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t capture = 0;
  CUgraph graph = nullptr;
  check(driver().get_capture_info(stream, &status, &capture, &graph, nullptr, nullptr),
        "examining the stream");
  if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) return {stream, capture, graph};
  if (status != CU_STREAM_CAPTURE_STATUS_NONE) invalid("the stream's capture has already failed");
  unsigned long long id = 0;  // NOLINT(google-runtime-int): the driver's type.
  check(driver().cuStreamGetId(stream, &id), "examining the stream");
  return {stream, id};
}

}  // namespace fuseline::cuda
