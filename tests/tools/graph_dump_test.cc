#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "fuseline/graph_builder.h"
#include "graph/error.h"
#include "ops/source.h"
#include "serialization/arrays/arrays.h"
#include "serialization/files/files.h"
#include "serialization/onnx/onnx_format.h"
#include "tests/tools/programs.h"
#include "tools/conformance/compare.h"
#include "tools/dump/modules.h"

namespace fuseline {
namespace {

using GraphDumpProgram = ProgramTest;

TEST_F(GraphDumpProgram, ShowsFusionsOnlyAfterFusing) {
  const std::string imported = shell("graph-dump block.onnx --stage imported").out;
  EXPECT_THAT(imported, testing::HasSubstr("input %x : float32[batch,n,n,32]"));
  EXPECT_THAT(imported, testing::Not(testing::HasSubstr("Fusion")));
  EXPECT_THAT(shell("graph-dump block.onnx --device h100").out, testing::HasSubstr("\nfusions:\n"));
}

TEST_F(GraphDumpProgram, PlansForSizesThatWouldNotFitInMemory) {
  const auto plan = [&](const std::string& flags) {
    return nlohmann::json::parse(shell("graph-dump block.onnx --device cpu --stage plan --format "
                                       "json --shape x=1x40000x40000x32" +
                                       flags)
                                     .out);
  };
  const nlohmann::json fused = plan("");
  EXPECT_EQ(fused.at("shapes").at("mask"), nlohmann::json({1, 40000, 40000}));
  EXPECT_GT(fused.at("workspace_bytes"), 1LL << 36);
  EXPECT_GT(fused.at("launches"), 0);
  EXPECT_LT(fused.at("launches"), plan(" --no-fusion").at("launches"));
}

TEST_F(GraphDumpProgram, NamesFromAModelStayText) {
  const std::string name = "a\"]; evil [label=\"<script>&lt;\xff\n\\";
  GraphBuilder graph;
  graph.output("y", graph.node("Relu", {graph.input(name, ElementType::kFloat32, {name})}));
  ASSERT_TRUE(value_or_throw(graph.build()).save(folder / "odd.onnx").ok());

  const auto json = nlohmann::json::parse(shell("graph-dump odd.onnx --format json").out);
  EXPECT_EQ(json.at("inputs").at(0).at("name"), "a\"]; evil [label=\"<script>&lt;\uFFFD\n\\");
  const Finished finished = shell("graph-dump odd.onnx --device cpu --output odd.svg");
  EXPECT_EQ(finished.err, "");
  EXPECT_THAT(
      read_file(folder / "odd.svg"),
      testing::HasSubstr(">a&quot;]; evil [label=&quot;&lt;script&gt;&amp;lt;\uFFFD \\</text>"));
}

TEST_F(GraphDumpProgram, DrawsALargeGraphWithoutFramesOrLongArrows) {
  GraphBuilder graph;
  const auto x = graph.input("x", ElementType::kFloat32, {8, 8});
  const auto skipped = graph.node("MatMul", {x, x});
  auto y = skipped;
  for (int layer = 0; layer < 50; ++layer) {
    y = graph.node("Sin", {graph.node("Cos", {graph.node("MatMul", {y, y})})});
  }
  graph.output("y", graph.node("MatMul", {y, skipped}));
  ASSERT_TRUE(value_or_throw(graph.build()).save(folder / "deep.onnx").ok());

  const std::string large = shell("graph-dump deep.onnx --device h100 --format dot").out;
  EXPECT_THAT(large, testing::HasSubstr(R"(loop fusion\nCos, Sin\n)"));
  EXPECT_THAT(large, testing::Not(testing::HasSubstr("subgraph")));
  EXPECT_LT(large.find(R"(label="#1")"), large.rfind(R"(label="#1")"));
  EXPECT_THAT(shell("graph-dump block.onnx --device h100 --format dot").out,
              testing::HasSubstr("subgraph"));
}

TEST_F(GraphDumpProgram, DrawsAPngWithALegendOfWhatItShows) {
  EXPECT_EQ(shell("graph-dump block.onnx --device h100 --output block.png").err, "");
  EXPECT_THAT(read_file(folder / "block.png"), testing::StartsWith("\x89PNG"));
  const std::string picture = shell("graph-dump block.onnx --device h100 --format svg").out;
  EXPECT_THAT(picture, testing::HasSubstr(">fusion: ops that run as one</text>"));
  EXPECT_THAT(picture, testing::Not(testing::HasSubstr("loop body")));
}

TEST_F(GraphDumpProgram, NamesTheModulesThatNodesCameFrom) {
  const OnnxGraph graph = {.inputs = {{"x", ElementType::kFloat32, {{8}}}},
                           .outputs = {{"y"}},
                           .nodes = {{"Sin", {"x"}, {"a"}, {}, "/net/layers/layers.0/wave/Sin"},
                                     {"Exp", {"a"}, {"y"}, {}, "/net/layers/layers.0/growth/Exp"}}};
  replace_file(folder / "named.onnx", serialize_model({.graph = graph, .opsets = {{"", 21}}}));
  const std::string dump = "graph-dump named.onnx --device cpu";
  for (const char* flags : {"", " --stage plan", " --format json"}) {
    EXPECT_THAT(shell(dump + flags).out, testing::HasSubstr("net.layers.0.{wave, growth}"));
  }
  EXPECT_THAT(shell(dump + " --format dot").out, testing::HasSubstr("net.layers.0.growth"));
}

TEST(ModuleNames, ComeFromTheScopesThatPyTorchLists) {
  Graph graph;
  const Node* node = graph.add(Iota{1}, {}, "node_arange");
  const ModuleNames names(
      {.nodes = {{.name = "node_arange", .scopes = "['', 'net', 'net.places', 'arange']"}}});
  EXPECT_EQ(names.of(*node), "net.places");
}

TEST_F(GraphDumpProgram, SaysWhyAModelIsCompiledForEachShape) {
  GraphBuilder graph;
  graph.output("y", graph.node("Squeeze", {graph.input("x", ElementType::kFloat32, {"n"})}));
  ASSERT_TRUE(value_or_throw(graph.build()).save(folder / "squeeze.onnx").ok());
  EXPECT_THAT(shell("graph-dump squeeze.onnx --device cpu").err,
              testing::HasSubstr("compiled anew for each shape: Squeeze"));
  EXPECT_EQ(shell("graph-dump block.onnx --device cpu --shape x=1x3x3x32").err, "");
}

TEST_F(GraphDumpProgram, WritesTheFusedGraphAsAModelThatRuns) {
  ASSERT_EQ(shell("graph-dump block.onnx --device h100 --output fused.onnx").exit_code, 0);
  EXPECT_THAT(read_file(folder / "fused.onnx"), testing::HasSubstr("projection_fusion_"));
  const auto outputs_of = [&](const std::string& model) {
    const std::string flags = " --input x=x.npy --input mask=mask.npy --output y.npz";
    EXPECT_EQ(shell("fuseline run " + model + flags).exit_code, 0);
    return read_arrays(folder / "y.npz");
  };
  const Tensors fused = outputs_of("fused.onnx");
  EXPECT_EQ(compare(fused, outputs_of("block.onnx"), {.fast = true}).fault, "");
}

TEST_F(GraphDumpProgram, RefusesBadInput) {
  expect_refusal("graph-dump block.onnx --output ./block.onnx", "it is the model itself");
  expect_refusal("graph-dump x.npy", "x.npy");
  expect_refusal("graph-dump block.onnx --shape x=1x2x3x32", "and n is 2 elsewhere");
  expect_refusal("graph-dump block.onnx --shape z=1", "the model has no input 'z'");
  expect_refusal("PATH=${PATH%%:*} graph-dump block.onnx --format svg", "install graphviz");
}

}  // namespace
}  // namespace fuseline
