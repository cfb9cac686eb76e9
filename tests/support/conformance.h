// The conformance harness as a one-line test:
//
//   CONFORMANCE_TEST(Softmax, LongRows) {
//     const Graph graph = ...;  // Or a Model.
//     expect_conforms(graph, {{.sizes = {{"n", 1}}}, {.shapes = {{"x", {3, 4097}}}}});
//   }
//
// That defines two tests. Softmax.LongRows runs `host_configurations`, and Softmax.LongRowsOnGpu
// runs `gpu_configurations`. Every test that needs a GPU has "Gpu" in its name.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <source_location>
#include <span>
#include <vector>

#include "tests/support/switches.h"
#include "tools/conformance/harness.h"
#include "tools/conformance/inputs.h"

// Without a GPU, ends the test as skipped, or as failed under FUSELINE_REQUIRE_GPU=1.
#define REQUIRE_GPU() \
  if (!::fuseline::gpu_or_skip()) return

#define CONFORMANCE_TEST(suite, name)        \
  void suite##name##Body();                  \
  TEST(suite, name) { suite##name##Body(); } \
  TEST(suite, name##OnGpu) {                 \
    REQUIRE_GPU();                           \
    suite##name##Body();                     \
  }                                          \
  void suite##name##Body()

namespace fuseline {

// Whether there is a GPU. If not, it marks the current test as REQUIRE_GPU says.
bool gpu_or_skip();

// The GPU if the current test has "Gpu" in its name, and else the CPU.
Device device_of_test();
// `gpu_configurations` or `host_configurations`, by the same rule.
std::vector<Configuration> configurations_of_test();

// Fails the test for each outcome that is not a pass.
void expect_passed(std::span<const Outcome> outcomes,
                   std::source_location where = std::source_location::current());

// Checks `source` in `configurations_of_test`, on one data set for each spec. With no specs, it
// takes two that give different values to the open sizes.
void expect_conforms(const GraphSource& source, std::vector<InputSpec> specs = {},
                     const CheckOptions& options = {},
                     std::source_location where = std::source_location::current());

template <class ModelOrGraph>
void expect_conforms(const ModelOrGraph& subject, std::vector<InputSpec> specs = {},
                     const CheckOptions& options = {},
                     std::source_location where = std::source_location::current()) {
  expect_conforms(source_of(subject), std::move(specs), options, where);
}

// FUSELINE_CASES, or else shared/models beside the checkout. It need not exist.
std::filesystem::path cases_folder();

}  // namespace fuseline
