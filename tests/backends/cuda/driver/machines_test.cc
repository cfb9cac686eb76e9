// Machines other than this one, each in a process of its own with stand-ins for NVIDIA's libraries.
#include "tests/stand_in/machine.h"

#include <dlfcn.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <functional>

#include "backends/cuda/driver/toolkit.h"
#include "backends/device.h"
#include "fuseline/graph_builder.h"
#include "fuseline/session.h"
#include "graph/host_tensor.h"
#include "tools/conformance/inputs.h"

namespace fuseline {
namespace {

using stand_in::Machine;
using testing::HasSubstr;

void* load_stand_in(const std::string& file) {
  const auto build = std::filesystem::canonical("/proc/self/exe").parent_path().parent_path();
  void* library = dlopen((build / "stand_in" / file).c_str(), RTLD_NOW);
  if (library == nullptr) internal_error("no stand-in ", file);
  return library;
}

void break_library(const char* stem) {
  for (const int major : {12, 13}) load_stand_in(absl::StrCat(major, "/", stem, ".so.", major));
}

// Expects the process's standard error to match `said`, which is a regular expression.
void on_stand_in(const std::function<void(Machine&)>& test, const char* said = "^$") {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [&] {
    unsetenv("FUSELINE_CUDA_AS");  // NOLINT(concurrency-mt-unsafe)
    void* machine = dlsym(load_stand_in("libcuda.so.1"), "stand_in_machine");
    test(*reinterpret_cast<decltype(&stand_in_machine)>(machine)());
    const testing::TestResult& result =
        *testing::UnitTest::GetInstance()->current_test_info()->result();
    for (int i = 0; i < result.total_part_count(); ++i) std::cerr << result.GetTestPartResult(i);
    std::_Exit(result.Failed() ? 1 : 0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), said);
}

// y = softmax(x) + w along rows and then along columns, which needs a weight and a workspace.
Model two_softmaxes() {
  GraphBuilder graph;
  const auto x = graph.input("x", ElementType::kFloat32, {"n", 64});
  const auto weight = graph.constant(random_tensor(ElementType::kFloat32, {64}, 1));
  const auto rows = graph.node("Add", {graph.node("Softmax", {x}), weight});
  graph.output("y", graph.node("Softmax", {rows}, {{"axis", 0}}));
  return value_or_throw(graph.build());
}

Tensors rows_on_host(std::int64_t count) {
  return {{"x", random_tensor(ElementType::kFloat32, {count, 64}, 2)}};
}

void expect_only_the_cpu(const Machine& machine, const std::string& cause) {
  for (int session = 0; session < 2; ++session) {
    EXPECT_EQ(value_or_throw(Session::create(two_softmaxes())).device(), Device::kCpu);
  }
  const absl::Status refusal = Session::create(two_softmaxes(), {.device = Device::kCuda}).status();
  EXPECT_EQ(refusal.code(), absl::StatusCode::kUnavailable);
  EXPECT_THAT(std::string(refusal.message()), HasSubstr(cause));
  EXPECT_FALSE(machine.cards[0].has_context);
}

constexpr const char* kSaidOnce = "^fuseline: running on the CPU, since [^\n]*\n$";

TEST(OtherMachines, WithoutNvrtcRunOnTheCpu) {
  on_stand_in(
      [](const Machine& machine) {
        break_library("libnvrtc");
        expect_only_the_cpu(machine, "there is no NVRTC for CUDA 13 or 12");
        expect_only_the_cpu(machine, "pip install fuseline[cuda13]");
      },
      kSaidOnce);
}

TEST(OtherMachines, WithoutCublasRunOnTheCpu) {
  on_stand_in(
      [](const Machine& machine) {
        break_library("libcublasLt");
        expect_only_the_cpu(machine, "there is no cuBLASLt");
      },
      kSaidOnce);
}

TEST(OtherMachines, WithADriverOlderThanTheLibrariesRunOnTheCpu) {
  on_stand_in(
      [](Machine& machine) {
        machine.driver_version = 12040;
        load_stand_in("12/libnvrtc.so.12");
        expect_only_the_cpu(machine, "no NVRTC for CUDA 12, the newest that the driver runs");
        machine.driver_version = 11080;
        expect_only_the_cpu(machine, "the driver is for CUDA 11; install one for CUDA 12");
      },
      kSaidOnce);
}

TEST(OtherMachines, BesideAFrameworkForCuda12TakeItsNvrtc) {
  on_stand_in([](const Machine& machine) {
    EXPECT_EQ(machine.driver_version, 13000);
    load_stand_in("wheel/libnvrtc.so.12");
    EXPECT_THAT(cuda::nvrtc_library().path(), HasSubstr("stand_in/wheel/libnvrtc.so.12"));
  });
}

TEST(OtherMachines, WithNvrtcOffTheLoadersPathFindItsBuiltins) {
  on_stand_in([](const Machine& /*machine*/) {
    const auto open_as_nvrtc_does = [] { return dlopen("libnvrtc-builtins.so.12.99", RTLD_LAZY); };
    load_stand_in("wheel/libnvrtc.so.12");
    EXPECT_EQ(open_as_nvrtc_does(), nullptr);
    cuda::nvrtc_library();
    EXPECT_NE(open_as_nvrtc_does(), nullptr);
  });
}

TEST(OtherMachines, WithAnOldCardRunOnTheCpu) {
  on_stand_in(
      [](Machine& machine) {
        machine.cards[0].compute_capability = 75;
        expect_only_the_cpu(machine, "is sm_75, and sm_80 or later is needed");
      },
      kSaidOnce);
}

TEST(OtherMachines, WithACardNewerThanNvrtcUseIt) {
  on_stand_in([](Machine& machine) {
    machine.cards[0].compute_capability = 990;
    EXPECT_TRUE(value_or_throw(Session::create(two_softmaxes())).run(rows_on_host(3)).ok());
    EXPECT_GT(machine.cards[0].launches, 0);
  });
}

TEST(OtherMachines, WithoutVirtualMemoryHoldOneWorkspace) {
  on_stand_in([](Machine& machine) {
    constexpr std::int64_t kMostRows = 1 << 16;
    machine.cards[0].has_virtual_memory = false;
    const Session session = value_or_throw(Session::create(two_softmaxes()));
    EXPECT_TRUE(session.run(rows_on_host(kMostRows)).ok());
    const std::int64_t largest = machine.cards[0].allocated_bytes;
    for (std::int64_t rows = kMostRows; rows < kMostRows * 5 / 4; rows += kMostRows / 16) {
      EXPECT_TRUE(session.run(rows_on_host(rows)).ok());
    }
    EXPECT_GT(machine.cards[0].allocated_bytes, largest);
    EXPECT_LT(machine.cards[0].allocated_bytes, largest * 3 / 2);
  });
}

TEST(OtherMachines, LeaveTheFirstCardAloneForASessionOnTheSecond) {
  on_stand_in([](const Machine& machine) {
    {
      const Session session = value_or_throw(Session::create(two_softmaxes(), {.gpu_index = 1}));
      const Tensor x = value_or_throw(rows_on_host(5).at("x").copy_to(Device::kCuda, 1));
      EXPECT_TRUE(session.run(rows_on_host(5000)).ok());
      EXPECT_TRUE(value_or_throw(session.run({{"x", x}})).at("y").copy_to(Device::kCpu).ok());
      EXPECT_TRUE(session.wait().ok());
    }
    EXPECT_GT(machine.cards[1].launches, 0);
    EXPECT_EQ(machine.cards[1].allocated_bytes, 0);
    EXPECT_FALSE(machine.cards[0].has_context);
  });
}

TEST(OtherMachines, RunASessionOnEachOfTwoUnlikeCards) {
  on_stand_in([](Machine& machine) {
    machine.cards[1].compute_capability = 89;
    const Session first = value_or_throw(Session::create(two_softmaxes()));
    const Session second = value_or_throw(Session::create(two_softmaxes(), {.gpu_index = 1}));
    for (int call = 0; call < 3; ++call) {
      for (const Session* session : {&first, &second})
        EXPECT_TRUE(session->run(rows_on_host(7)).ok());
    }
    EXPECT_GT(machine.cards[0].launches, 0);
    EXPECT_EQ(machine.cards[0].launches, machine.cards[1].launches);

    const Tensor x = rows_on_host(7).at("x");
    const Tensor on_first = value_or_throw(x.copy_to(Device::kCuda));
    EXPECT_EQ(second.run({{"x", on_first}}).status().message(),
              "tensor 'x' is on GPU 0, but the session runs on GPU 1");
    const Tensor on_second = value_or_throw(on_first.copy_to(Device::kCuda, 1));
    EXPECT_EQ(reals_of(copy_of(on_second, Device::kCpu)), reals_of(x));
    EXPECT_EQ(Session::create(two_softmaxes(), {.device = Device::kCuda, .gpu_index = 2})
                  .status()
                  .message(),
              "no usable GPU: there is no GPU 2; this process sees 2");
  });
}

}  // namespace
}  // namespace fuseline
