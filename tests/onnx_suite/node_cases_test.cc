// The node cases of ONNX's own test suite. Every case passes, but for those in exceptions.cc.
#include <fnmatch.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "backends/device.h"
#include "serialization/export/export.h"
#include "tests/onnx_suite/exceptions.h"
#include "tests/support/conformance.h"
#include "tools/conformance/case_folder.h"

namespace fuseline {
namespace {

// A release of the suite is cut into parts, which can run side by side.
constexpr int kSuiteParts = 8;

struct SuitePart {
  SuiteRelease release;
  int index;

  friend void PrintTo(const SuitePart& self, std::ostream* out) { *out << self.index; }
};

std::filesystem::path suite_folder(SuiteRelease release) {
  const bool is_debian = release == SuiteRelease::kDebian;
  if (const char* folder =
          std::getenv(is_debian ? "FUSELINE_ONNX_CASES" : "FUSELINE_NEWER_ONNX_CASES")) {
    return folder;
  }
  return is_debian ? "/usr/share/libonnx-testdata/data/node" : FUSELINE_NEWER_ONNX_CASES;
}

bool case_matches(const std::string& name, const char* pattern) {
  return fnmatch(absl::StrCat("test_", pattern).c_str(), name.c_str(), 0) == 0;
}

bool is_random_case(const std::string& name) {
  return std::ranges::any_of(random_cases(), std::bind_front(case_matches, name));
}

Verdict expected_verdict(const std::string& name, SuiteRelease release) {
  const auto matches = std::bind_front(case_matches, name);
  for (const DisputedCases& disputed : disputed_cases()) {
    if (disputed.release == release && matches(disputed.pattern)) return Verdict::kFailed;
  }
  const bool is_refused =
      std::ranges::any_of(refused_cases(), matches) ||
      (std::ranges::any_of(refused_function_cases(), matches) && !matches("*_expanded*"));
  return is_refused ? Verdict::kUnsupported : Verdict::kPassed;
}

using SourceMaker = GraphSource (*)(const Model&);

// The inputs that the computed sizes of `graph` follow from.
std::vector<std::string> sources_of_sizes(const Graph& graph) {
  Graph sizes = graph.clone();
  sizes.keep_outputs({});
  sizes.tidy();
  std::vector<std::string> names;
  for (const Value* input : sizes.inputs()) {
    if (input->is_used()) names.push_back(sizes.input_names()[input->index()]);
  }
  return names;
}

// Each graph is fused for the H100, exported, and imported again. The second import would give
// computed sizes other names, so the inputs that they follow from are made constants.
GraphSource exported_source(const Model& model) {
  const auto import = [model](const InputFacts& facts) {
    Graph fused = import_graph(model, facts);
    if (!fused.computed_sizes().empty()) throw UnknownValues("sizes", sources_of_sizes(fused));
    optimize(fused, {.target = Target::h100(), .precision = Precision::kStrict});
    const std::string bytes = export_onnx(fused);
    Graph again = import_graph(value_or_throw(Model::from_bytes(std::as_bytes(std::span(bytes)))));
    for (const Dim& size : fused.assumptions()) again.assume_nonnegative(size);
    return again;
  };
  return {declared_inputs(model), import};
}

// The first outcome that is not a pass, or else any.
Outcome run_node_case(const std::filesystem::path& folder, SourceMaker make_source,
                      std::span<const Configuration> configurations) {
  const absl::StatusOr<Model> model = Model::load(folder / kCaseModel);
  if (!model.ok()) return outcome_of_error("load", model.status());
  std::vector<DataSet> data_sets = read_data_sets(folder, *model);
  if (is_random_case(folder.filename())) {
    for (DataSet& data_set : data_sets) data_set.stored.clear();
  }
  const std::vector<Outcome> outcomes =
      check_case(make_source(*model), data_sets, configurations, {.allow_nan = true});
  for (const Outcome& outcome : outcomes) {
    if (outcome.verdict != Verdict::kPassed) return outcome;
  }
  return outcomes.back();
}

void check_suite_part(const SuitePart& part, SourceMaker make_source,
                      std::span<const Configuration> configurations) {
  const std::filesystem::path root = suite_folder(part.release);
  if (!std::filesystem::is_directory(root)) GTEST_SKIP() << "there are no cases in " << root;
  const std::vector<std::filesystem::path> cases = find_cases(root);
  std::map<Verdict, int> counts;
  int random = 0;
  for (std::size_t i = part.index; i < cases.size(); i += kSuiteParts) {
    const std::string name = cases[i].filename();
    const Outcome outcome = run_node_case(cases[i], make_source, configurations);
    EXPECT_STREQ(name_of(outcome.verdict), name_of(expected_verdict(name, part.release)))
        << name << ", " << outcome.configuration << ": " << outcome.message;
    ++(is_random_case(name) ? random : counts[outcome.verdict]);
  }
  EXPECT_GT(counts[Verdict::kPassed], 0);
  std::cout << counts[Verdict::kPassed] << " passed, " << random << " random, "
            << counts[Verdict::kUnsupported] << " refused, " << counts[Verdict::kFailed]
            << " differ\n";
}

class NodeCases : public testing::TestWithParam<SuitePart> {};

TEST_P(NodeCases, OnHost) { check_suite_part(GetParam(), source_of, host_configurations()); }

TEST_P(NodeCases, AfterExport) {
  check_suite_part(GetParam(), exported_source, std::vector{host_configurations().front()});
}

// Most cases are one node, which compiles to the same kernel with fusion as without.
TEST_P(NodeCases, OnGpu) {
  REQUIRE_GPU();
  std::vector<Configuration> configurations = configurations_of_test();
  std::erase_if(configurations, [](const Configuration& configuration) {
    return configuration.name != "cuda fused strict" && configuration.name != "cuda fused fast";
  });
  ASSERT_EQ(configurations.size(), 2);
  check_suite_part(GetParam(), source_of, configurations);
}

auto parts_of_release(SuiteRelease release) {
  std::vector<SuitePart> parts;
  parts.reserve(kSuiteParts);
  for (int index = 0; index < kSuiteParts; ++index) parts.push_back({release, index});
  return testing::ValuesIn(parts);
}

INSTANTIATE_TEST_SUITE_P(Debian, NodeCases, parts_of_release(SuiteRelease::kDebian));
INSTANTIATE_TEST_SUITE_P(Newer, NodeCases, parts_of_release(SuiteRelease::kNewer));

}  // namespace
}  // namespace fuseline
