#include "backends/cuda/execution/kernel_cache.h"

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "backends/cuda/driver/compiler.h"

namespace fuseline::cuda {
namespace {

namespace fs = std::filesystem;

class KernelCache : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(folder); }

  [[nodiscard]] std::string cubin(int value = 1, const Target& target = Target::h100()) const {
    const auto kernel = std::make_shared<const Kernel>(Kernel{
        "store", absl::StrCat("extern \"C\" __global__ void store(int* x) { *x = ", value, "; }")});
    return cached_cubins({&kernel, 1}, target, folder, most_bytes).at(0);
  }

  [[nodiscard]] std::vector<fs::path> entries() const {
    return {fs::directory_iterator(folder), fs::directory_iterator()};
  }

  fs::path folder = fs::path(testing::TempDir()) / absl::StrCat("kernel_cache_", getpid());
  std::uintmax_t most_bytes = 1 << 20;
};

TEST_F(KernelCache, CompilesOnceForEachSourceAndArchitecture) {
  const std::string first = cubin();
  const fs::path entry = entries().at(0);
  const fs::file_time_type long_ago = fs::last_write_time(entry) - std::chrono::hours(1);
  fs::last_write_time(entry, long_ago);
  EXPECT_EQ(cubin(), first);
  EXPECT_EQ(fs::last_write_time(entry), long_ago);

  EXPECT_NE(cubin(2), first);
  EXPECT_NE(cubin(1, Target::a100()), first);
  EXPECT_EQ(entries().size(), 3);
}

TEST_F(KernelCache, ForgetsWhatWasUsedLeastRecentlyAndTouchesNoOtherFile) {
  const auto add_entry = [&](int value, int age_in_days) {
    std::ignore = cubin(value);
    const fs::path added = std::ranges::max(
        entries(), {}, [](const fs::path& file) { return fs::last_write_time(file); });
    fs::last_write_time(added, fs::last_write_time(added) - std::chrono::days(age_in_days));
    return added;
  };
  const fs::path used_again = add_entry(1, 9);
  const fs::path unused = add_entry(2, 5);
  const fs::path abandoned = unused.string() + ".12345";
  const fs::path foreign = folder / "notes.kernel";
  for (const fs::path& file : {abandoned, foreign}) {
    fs::copy_file(unused, file);
    fs::last_write_time(file, fs::last_write_time(unused));
  }
  most_bytes = fs::file_size(unused) * 5 / 2;
  std::ignore = cubin(1);
  std::ignore = cubin(3);
  EXPECT_THAT(entries(), testing::UnorderedElementsAre(used_again, foreign, testing::_));
  EXPECT_FALSE(fs::exists(unused) || fs::exists(abandoned));
}

TEST_F(KernelCache, ReplacesADamagedEntry) {
  const std::string good = cubin();
  const fs::path entry = entries().at(0);
  const auto size = fs::file_size(entry);
  std::fstream(entry, std::ios::in | std::ios::out).seekp(200) << "damage";
  EXPECT_EQ(cubin(), good);
  fs::resize_file(entry, 10);
  EXPECT_EQ(cubin(), good);
  EXPECT_EQ(fs::file_size(entry), size);
}

TEST_F(KernelCache, WorksWhereItCannotWrite) {
  std::ofstream(folder) << "a file where the folder should be";
  EXPECT_THAT(cubin(), testing::StartsWith("\177ELF"));
}

// A limit on the size of files fails a write half way, as a full disk does.
TEST_F(KernelCache, LeavesNothingOnAFullDisk) {
  rlimit usual = {};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit full = {100, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &full);
  const std::string compiled = cubin();
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_THAT(entries(), testing::IsEmpty());
  EXPECT_EQ(compiled, cubin());
}

TEST_F(KernelCache, TwoProcessesLeaveOneEntry) {
  const pid_t other = fork();
  const std::string mine = cubin();
  const bool is_stored = cubin() == mine;
  if (other == 0) _exit(is_stored ? 0 : 1);
  int status = -1;
  waitpid(other, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(is_stored);
  EXPECT_EQ(entries().size(), 1);
}

TEST(Compiler, ReportsErrorsAndSpills) {
  EXPECT_THAT([] { compile({"broken", "nonsense here"}, Target::h100()); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("\"nonsense\" is undefined")));
  const CompiledKernel report = {.log =
                                     "0 bytes stack frame, 24 bytes spill stores, 8 bytes spill"};
  EXPECT_EQ(report.spilled_bytes(), 24);
}

// A thread holds 100 values, and has 64 registers until the relief of 2.
TEST(Compiler, RaisesTheReliefOfAKernelUntilItDoesNotSpill) {
  const std::string source = R"(#include "backends/cuda/kernels/relief.cuh"
using fuseline::cuda::kRelief;
extern "C" __global__ void __launch_bounds__(kRelief < 2 ? 1024 : 128, 1) reverse(volatile float* x) {
  float held[100];
#pragma unroll
  for (int i = 0; i < 100; ++i) held[i] = x[i];
#pragma unroll
  for (int i = 0; i < 100; ++i) x[i] = held[99 - i];
})";
  EXPECT_GT(compile({"reverse", source, /*reliefs=*/1}, Target::a100()).spilled_bytes(), 0);
  EXPECT_EQ(compile({"reverse", source, /*reliefs=*/2}, Target::a100()).spilled_bytes(), 0);
}

}  // namespace
}  // namespace fuseline::cuda
