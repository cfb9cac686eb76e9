#include "tests/support/endurance.h"

#include "backends/cuda/driver/driver.h"
#include "tests/support/conformance.h"

namespace fuseline::cuda {
namespace {

std::int64_t device_bytes_in_use() {
  const GpuScope scope;
  std::size_t free = 0;
  std::size_t total = 0;
  check(driver().cuMemGetInfo(&free, &total), "measuring memory");
  return static_cast<std::int64_t>(total - free);
}

// The driver counts the memory of every process, so this needs the card to itself.
TEST(GpuMemory, StaysFlatOverManyCallsAndShapes) {
  REQUIRE_LARGE_TESTS();
  REQUIRE_GPU();
  Endurance endurance(Device::kCuda);
  const std::int64_t host_before = process_memory().resident_bytes;
  const std::int64_t device_before = device_bytes_in_use();
  endurance.run_many();
  const std::int64_t host_growth = process_memory().resident_bytes - host_before;
  const std::int64_t device_growth = device_bytes_in_use() - device_before;
  RecordProperty("host_growth_bytes", std::to_string(host_growth));
  RecordProperty("device_growth_bytes", std::to_string(device_growth));
  EXPECT_LT(host_growth, 8 << 20);
  EXPECT_LT(std::abs(device_growth), 8 << 20) << "is another process using the card?";
}

}  // namespace
}  // namespace fuseline::cuda
