#include "backends/cuda/runtime/graph_cache.h"

#include <gmock/gmock.h>

#include "backends/device.h"
#include "graph/host_tensor.h"
#include "tests/support/conformance.h"

namespace fuseline::cuda {
namespace {

// Each round's buffer is a new allocation, and usually has the address of the one before.
TEST(GpuGraphCache, AGraphDoesNotOutliveTheMemoryThatItCopiesOrFills) {
  REQUIRE_GPU();
  const GpuScope scope;
  const Owned<CUstream> stream = create_stream();
  const Tensor sevens =
      copy_of(tensor_of_reals(ElementType::kUInt8, {64}, std::vector(64, 7.0)), Device::kCuda);
  for (const bool fills : {false, true}) {
    GraphCache graphs;
    for (int round = 0; round < 3; ++round) {
      const Tensor buffer = allocate_tensor(ElementType::kUInt8, sevens.shape(), Device::kCuda);
      const CUdeviceptr to = address_of(buffer.data());
      enqueue_fill(to, 0, buffer.size(), stream.get());
      int enqueued = 0;
      for (int call = 0; call < 4; ++call) {
        graphs.launch("work", stream.get(), [&](CUstream queue) {
          ++enqueued;
          if (fills) {
            enqueue_fill(to, 7, buffer.size(), queue);
          } else {
            enqueue_copy(address_of(sevens.data()), to, buffer.size(), queue);
          }
        });
      }
      EXPECT_EQ(enqueued, 2) << "once directly and once for the capture, in round " << round;
      EXPECT_THAT(reals_of(copy_of(buffer, Device::kCpu, stream.get())), testing::Each(7));
    }
  }
}

}  // namespace
}  // namespace fuseline::cuda
