#include "tests/backends/cuda/support.h"
#include "tests/serialization/support.h"

namespace fuseline::cuda {
namespace {

// y is the negated non-zero elements of x.
Engine compressing_engine() {
  const OnnxGraph graph = {{float_port("x", {"n"})},
                           {{"y"}},
                           {},
                           {{"Cast", {"x"}, {"mask"}, {{"to", 9}}},
                            {"Compress", {"x", "mask"}, {"kept"}},
                            {"Neg", {"kept"}, {"y"}}}};
  return {source_of(model_of(graph)), engine_options({}, find_target(Device::kCuda))};
}

TEST(GpuComputedSizes, OutputsStayWhereTheInputsAre) {
  REQUIRE_GPU();
  Engine engine = compressing_engine();
  const Tensor y = engine.run({{"x", on_gpu(floats({3}, {4, 0, 5}))}}).at("y");
  EXPECT_EQ(y.device(), Device::kCuda);
  EXPECT_THAT(reals_of(copy_of(y, Device::kCpu)), ElementsAre(-4, -5));
}

TEST(GpuComputedSizes, ACaptureIsRefusedAndGoesOn) {
  REQUIRE_GPU();
  const GpuScope scope;
  Engine engine = compressing_engine();
  const Tensors inputs = {{"x", on_gpu(floats({3}, {4, 0, 5}))}};
  const Tensors outputs = {{"y", on_gpu(floats({2}, {0, 0}))}};
  const Owned<CUstream> stream = create_stream();
  capture(stream.get(), [&] {
    EXPECT_THAT(failure_of([&] { engine.run(inputs, outputs, stream.get()); }),
                HasSubstr("sizes that its data decides"));
  });
  engine.run(inputs, outputs, stream.get());
  EXPECT_THAT(reals_of(copy_of(outputs.at("y"), Device::kCpu)), ElementsAre(-4, -5));
}

}  // namespace
}  // namespace fuseline::cuda
