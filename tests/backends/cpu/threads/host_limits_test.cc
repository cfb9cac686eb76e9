#include "backends/cpu/threads/host_limits.h"

#include <gtest/gtest.h>
#include <omp.h>
#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <map>
#include <string>
#include <thread>

#include "backends/cpu/backend.h"

namespace fuseline::cpu {
namespace {

// A folder that stands for the root of the file system.
class HostLimits : public ::testing::Test {
 protected:
  void SetUp() override { unsetenv("OMP_NUM_THREADS"); }
  void TearDown() override { std::filesystem::remove_all(root_); }

  const std::filesystem::path& root_with(const std::map<std::string, std::string>& files) {
    std::filesystem::remove_all(root_);
    for (const auto& [name, text] : files) {
      std::filesystem::create_directories((root_ / name).parent_path());
      std::ofstream(root_ / name) << text << "\n";
    }
    return root_;
  }

 private:
  std::filesystem::path root_ = absl::StrCat(::testing::TempDir(), "host_limits_", getpid());
};

TEST_F(HostLimits, TheDefaultThreadsFollowTheAffinity) {
  EXPECT_EQ(host_target(5).processors, 5);
  std::jthread([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    EXPECT_EQ(host_target().processors, 1);
  });
}

TEST_F(HostLimits, TheDefaultThreadsFollowTheEnvironment) {
  const int cores = omp_get_num_procs();
  const std::map<std::string, int> cases = {
      {"1", 1}, {"4000,1", cores}, {"0", cores}, {"many", cores}, {"", cores}};
  for (const auto& [setting, threads] : cases) {
    setenv("OMP_NUM_THREADS", setting.c_str(), 1);
    EXPECT_EQ(default_threads(root_with({})), threads) << setting;
  }
  setenv("OMP_NUM_THREADS", "1", 1);
  EXPECT_EQ(host_target().processors, 1);
  unsetenv("OMP_NUM_THREADS");
}

TEST_F(HostLimits, TheDefaultThreadsFollowTheQuota) {
  const auto in_version_2 = [&](const std::string& outer, const std::string& own) {
    return default_threads(root_with({{"proc/self/cgroup", "0::/pod/app"},
                                      {"sys/fs/cgroup/pod/cpu.max", outer},
                                      {"sys/fs/cgroup/pod/app/cpu.max", own}}));
  };
  // The container sees its own group as the top one.
  const auto in_version_1 = [&](const std::string& quota) {
    return default_threads(root_with({{"proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/docker/f00"},
                                      {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", quota},
                                      {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"}}));
  };
  const int cores = omp_get_num_procs();
  EXPECT_EQ(in_version_2("max 100000", "max 100000"), cores);
  EXPECT_EQ(in_version_2("max 100000", "50000 100000"), 1);
  EXPECT_EQ(in_version_2("100000 100000", "800000 100000"), 1);
  EXPECT_EQ(in_version_2("max 100000", "150000 100000"), std::min(cores, 2));
  EXPECT_EQ(in_version_1("-1"), cores);
  EXPECT_EQ(in_version_1("100000"), 1);
}

TEST_F(HostLimits, TheHeadroomIsTheLimitLessWhatIsHeld) {
  const auto headroom = [&](const std::string& limit, const std::string& pages) {
    return memory_headroom(root_with({{"proc/self/cgroup", "0::/app"},
                                      {"proc/self/statm", pages},
                                      {"sys/fs/cgroup/app/memory.max", limit}}));
  };
  // Swap space adds the same to each.
  EXPECT_EQ(headroom("9000000", "0 0 0") - headroom("1000000", "0 0 0"), 8'000'000);
  EXPECT_EQ(headroom("9000000", "0 0 0") - headroom("9000000", "900 50 20"), 30 * getpagesize());
  EXPECT_GT(headroom("max", "0 0 0"), headroom("9000000", "0 0 0"));
}

}  // namespace
}  // namespace fuseline::cpu
