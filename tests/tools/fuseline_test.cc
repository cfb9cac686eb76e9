#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "backends/device.h"
#include "fuseline/graph_builder.h"
#include "fuseline/session.h"
#include "graph/host_tensor.h"
#include "serialization/arrays/arrays.h"
#include "serialization/arrays/zip_archive.h"
#include "serialization/files/files.h"
#include "serialization/onnx/onnx_format.h"
#include "tests/tools/programs.h"
#include "tools/conformance/compare.h"
#include "tools/conformance/inputs.h"

namespace fuseline {
namespace {

using testing::HasSubstr;

class FuselineProgram : public ProgramTest {
 protected:
  [[nodiscard]] Tensors given_inputs() const {
    return {{"x", read_array(folder / "x.npy")}, {"mask", read_array(folder / "mask.npy")}};
  }

  [[nodiscard]] Tensors expected_outputs() const {
    const Model model = value_or_throw(Model::load(folder / "block.onnx"));
    return value_or_throw(
        value_or_throw(Session::create(model, {.device = Device::kCpu})).run(given_inputs()));
  }

  void expect_outputs_in(const char* file) const {
    EXPECT_EQ(compare(read_arrays(folder / file), expected_outputs(), {}).fault, "");
  }

  // Array files are told apart by their contents, so these may be .npy under another name.
  void write_case(const std::string& name, const Tensor& stored) const {
    const std::filesystem::path data = folder / name / "test_data_set_0";
    std::filesystem::create_directories(data);
    std::filesystem::copy(folder / "block.onnx", folder / name / "model.onnx");
    std::filesystem::copy(folder / "x.npy", data / "input_0.pb");
    std::filesystem::copy(folder / "mask.npy", data / "input_1.pb");
    write_npy(data / "output_0.pb", stored);
  }

  const std::string run = "fuseline run block.onnx --device cpu ";
  const std::string both_inputs = " --input x=x.npy --input mask=mask.npy ";
};

TEST_F(FuselineProgram, RunWritesWhatASessionGives) {
  const Finished finished =
      shell("fuseline run" + both_inputs + "block.onnx --precision strict --output y.npz");
  EXPECT_EQ(finished.exit_code, 0);
  EXPECT_THAT(finished.out, HasSubstr("y  float32[1,3,3,32]"));
  EXPECT_THAT(finished.err, HasSubstr(why_no_gpu().empty() ? "device: cuda" : why_no_gpu()));
  expect_outputs_in("y.npz");
}

TEST_F(FuselineProgram, RunConvertsAWiderRealWithANotice) {
  Tensors inputs = given_inputs();
  inputs["x"] = converted(inputs["x"], ElementType::kFloat64);
  write_npz(folder / "in.npz", inputs);
  EXPECT_EQ(shell(run + "--inputs in.npz --output y.npz").err,
            "note: input 'x' is float64; converted to float32\n");
  expect_outputs_in("y.npz");
}

TEST_F(FuselineProgram, RunTakesWholeNumbersForARealInput) {
  const Tensor mask = random_tensor(ElementType::kInt64, {1, 3, 3}, 3);
  write_npy(folder / "mask.npy", converted(mask, ElementType::kFloat32));
  for (const ElementType type : {ElementType::kInt64, ElementType::kBool}) {
    write_npy(folder / "whole.npy", converted(mask, type));
    EXPECT_EQ(shell(run + "--input x=x.npy --input mask=whole.npy --output y.npz").err,
              absl::StrCat("note: input 'mask' is ", name_of(type), "; converted to float32\n"));
    expect_outputs_in("y.npz");
  }
}

TEST_F(FuselineProgram, RunPassesOverWhatElseAnArchiveHolds) {
  const std::string x = read_file(folder / "x.npy");
  const std::string mask = read_file(folder / "mask.npy");
  const auto write_archive = [&](const ZipPieces& entries) {
    replace_file(folder / "in.npz", [&](std::ostream& out) { write_zip(entries, out); });
  };
  write_archive({{"x.npy", {x}}, {"mask.npy", {mask}}, {"title.npy", {"no array of numbers"}}});
  EXPECT_EQ(shell(run + "--inputs in.npz --output y.npz").err,
            "note: in.npz: the model takes no input 'title'; ignored\n");
  expect_outputs_in("y.npz");
  write_archive({{"arr_0.npy", {x}}});
  expect_refusal("fuseline bench block.onnx --inputs in.npz", "the model has no input 'arr_0'");
}

TEST_F(FuselineProgram, NeverWritesOverAFileThatItReads) {
  write_npz(folder / "in.npz", given_inputs());
  std::filesystem::create_symlink("block.onnx", folder / "link.npz");
  const auto contents = [&] { return shell("cat block.onnx in.npz x.npy").out; };
  const std::string before = contents();
  for (const char* program : {"fuseline run", "fuseline bench", "graph-dump --format text"}) {
    const std::string command = absl::StrCat(program, " block.onnx ");
    expect_refusal(command + "--inputs in.npz --output link.npz", "it is the model itself");
    expect_refusal(command + "--inputs in.npz --output ./in.npz", "it is the file of --inputs");
    expect_refusal(command + both_inputs + "--output x.npy", "it is the file of input 'x'");
  }
  EXPECT_EQ(contents(), before);
}

TEST_F(FuselineProgram, WritesNoFormatUnderTheNameOfAnother) {
  expect_refusal(run + both_inputs + "--output y.csv", "written as .npz or .npy, not as .csv");
  expect_refusal("graph-dump block.onnx --output y.pdf", ".png or .onnx, not as .pdf");
  expect_refusal("graph-dump block.onnx --format dot --output y.json", "its name says json");
  EXPECT_EQ(shell("ls y.*").out, "");
  EXPECT_EQ(shell("graph-dump block.onnx --format json --output y.out").exit_code, 0);
  EXPECT_EQ(shell(run + both_inputs + "--output /dev/null").exit_code, 0);
}

TEST_F(FuselineProgram, RunRefusesBadInputAndKeepsAnOldOutput) {
  write_npy(folder / "integers.npy",
            tensor_of_integers(ElementType::kInt32, {1, 3, 3}, Extents(9, (1 << 24) + 1)));
  write_npy(folder / "huge.npy", random_tensor(ElementType::kFloat64, {1, 3, 3}, 0, 1e300));
  replace_file(folder / "cut.onnx", read_file(folder / "block.onnx").substr(0, 1000));
  replace_file(folder / "y.npz", "old");
  const std::string with_x = run + "--output y.npz --input x=x.npy ";
  expect_refusal("fuseline run absent.onnx", "absent.onnx");
  expect_refusal("fuseline run cut.onnx", "cut.onnx");
  expect_refusal(with_x, "input 'mask' is missing; the model expects float32[batch,n,n]");
  expect_refusal(with_x + "--input musk=mask.npy", "no input 'musk'; it takes 'x'");
  expect_refusal(with_x + "--input mask=absent.npy", "absent.npy");
  expect_refusal(with_x + "--input mask.npy", "expected --input NAME=FILE");
  expect_refusal(with_x + "--input x=x.npy", "'x' is given twice");
  expect_refusal(with_x + "--input mask=x.npy", "has shape [1,3,3,32], but the model expects");
  expect_refusal(with_x + "--input mask=integers.npy", "which does not fit float32");
  expect_refusal(with_x + "--input mask=huge.npy", "the model expects float32");
  expect_refusal(with_x + "--shape mask=1x3xthree", "expected a shape such as");
  expect_refusal(with_x + "--shape x=1x4x4x32", "its file has [1,3,3,32]");
  expect_refusal(with_x + "--input mask=mask.npy --memory-limit 1", "the memory limit is 1 bytes");
  expect_refusal(run + both_inputs + "--output absent/y.npz", "there is no folder absent");
  if (!why_no_gpu().empty()) {
    expect_refusal("fuseline run block.onnx --device cuda" + both_inputs, "no usable GPU");
  }
  EXPECT_EQ(read_file(folder / "y.npz"), "old");
}

TEST_F(FuselineProgram, AWrongCommandLineExitsWithTwo) {
  for (const char* arguments :
       {"", "fly", "run", "run block.onnx --device h100", "check a --threads -1"}) {
    EXPECT_EQ(shell(absl::StrCat("fuseline ", arguments)).exit_code, 2) << arguments;
  }
  EXPECT_EQ(shell("fuseline run --help").exit_code, 0);
}

TEST_F(FuselineProgram, CheckMakesUpDataForABareModel) {
  const Finished finished = shell("fuseline check block.onnx --device cpu --shape x=1x5x5x32");
  EXPECT_EQ(finished.exit_code, 0) << finished.err;
  EXPECT_THAT(finished.out, testing::ContainsRegex("cpu fused +passed +error .* against unfused"));
}

TEST_F(FuselineProgram, CheckGoesOnAfterAFailure) {
  const Tensor right = expected_outputs().at("y");
  write_case("cases/right", right);
  set_real(right, 5, real_at(right, 5) + 1);
  write_case("cases/off", right);
  const Finished finished = shell("fuseline check absent.onnx cases --device cpu");
  EXPECT_EQ(finished.exit_code, 1);
  EXPECT_THAT(finished.out, HasSubstr("1 passed, 2 failed, 0 unsupported"));
  EXPECT_THAT(finished.err, HasSubstr("test_data_set_0: against the stored outputs, output 'y'"));
  EXPECT_EQ(shell("fuseline check cases/right --device cpu").exit_code, 0);
}

TEST_F(FuselineProgram, BenchReportsJsonAndWritesWhatItTimed) {
  const Finished finished =
      shell("fuseline bench block.onnx --json --seconds 0 --precision strict --output y.npz" +
            both_inputs);
  const auto report = nlohmann::json::parse(finished.out);
  EXPECT_EQ(report.at("device"), why_no_gpu().empty() ? "cuda" : "cpu");
  EXPECT_GT(report.at("first_run_ms"), 0);
  EXPECT_GE(report.at("median_us"), report.at("min_us"));
  EXPECT_GT(report.at("min_us"), 0);
  expect_outputs_in("y.npz");
}

TEST_F(FuselineProgram, BenchTimesCallsOnHostData) {
  const Finished finished =
      shell("fuseline bench block.onnx --host-data --seconds 0 --precision strict --output y.npz" +
            both_inputs);
  EXPECT_THAT(finished.out, HasSubstr("median"));
  expect_outputs_in("y.npz");
}

TEST_F(FuselineProgram, ProfileAccountsForEveryMatmul) {
  const Finished finished =
      shell("fuseline bench block.onnx --json --seconds 0 --profile --no-fusion" + both_inputs);
  const auto report = nlohmann::json::parse(finished.out);
  double flops = 0;
  for (const nlohmann::json& node : report.at("profile")) {
    EXPECT_GT(node.at("median_us"), 0);
    EXPECT_GT(node.at("bytes"), 0);
    flops += node.at("flops").get<double>();
  }
  EXPECT_EQ(flops, 2 * (6 * 3 * 3 * 32 * 32 + 3 * 3 * 3 * 32));
}

TEST_F(FuselineProgram, TraceHasEachCallAndNodeInTurn) {
  const std::string bench = "fuseline bench block.onnx --seconds 0" + both_inputs;
  const auto report = nlohmann::json::parse(shell(bench + " --json --profile --trace t.json").out);
  std::vector<std::string> expected = {"load", "create", "first run"};
  expected.insert(expected.end(), report.at("calls").get<int>(), "run");
  for (const nlohmann::json& node : report.at("profile")) expected.push_back(node.at("node"));

  const auto trace = nlohmann::json::parse(read_file(folder / "t.json"));
  std::vector<std::string> names;
  double end = 0;
  for (const nlohmann::json& event : trace.at("traceEvents")) {
    if (event.at("ph") != "X") continue;
    names.push_back(event.at("name"));
    EXPECT_GT(event.at("ts"), end);
    end = event.at("ts").get<double>() + event.at("dur").get<double>();
  }
  EXPECT_EQ(names, expected);
  expect_refusal(bench + " --trace block.onnx", "it is the model itself");
  expect_refusal(bench + " --trace t.npz", "a trace is written as .json");
  expect_refusal(bench + " --trace both --output ./both", "also the file of --output");
}

TEST_F(FuselineProgram, ASeedRepeatsARun) {
  GraphBuilder graph;
  graph.output("y", graph.node("RandomNormal", {}, {{"shape", {4}}}));
  ASSERT_TRUE(value_or_throw(graph.build()).save(folder / "noise.onnx").ok());
  const auto run = [&](const char* flags) {
    return shell(absl::StrCat("fuseline run noise.onnx", flags)).out;
  };
  EXPECT_EQ(run(" --seed 1"), run(" --seed 1"));
  EXPECT_NE(run(" --seed 1"), run(" --seed 2"));
  EXPECT_NE(run(""), run(""));
}

TEST_F(FuselineProgram, InfoDescribesAModel) {
  const Finished finished = shell("fuseline info block.onnx");
  EXPECT_EQ(finished.exit_code, 0);
  EXPECT_EQ(finished.err, "");
  EXPECT_THAT(finished.out, HasSubstr("inputs:\n  x     float32[batch,n,n,32]\n"));
  EXPECT_THAT(finished.out, HasSubstr("outputs:\n  y  float32[batch,n,n,32]\n"));
  EXPECT_THAT(finished.out, HasSubstr("one graph serves all sizes"));
  expect_refusal("fuseline info x.npy", "expected an ONNX model");
}

TEST_F(FuselineProgram, InfoListsAllThatIsNotSupported) {
  const auto info_of = [&](std::vector<OnnxNode> nodes) {
    const OnnxPort x = {"x", ElementType::kFloat32, {{1, "", "n"}}};
    replace_file(
        folder / "odd.onnx",
        serialize_model({.graph = {.inputs = {x}, .outputs = {{"y"}}, .nodes = std::move(nodes)},
                         .opsets = {{"", 21}}}));
    const Finished finished = shell("fuseline info odd.onnx");
    EXPECT_EQ(finished.exit_code, 1);
    EXPECT_THAT(finished.out, HasSubstr("x  float32[1,?,n]"));
    return finished.out;
  };
  EXPECT_THAT(info_of({{"Relu", {"x"}, {"a"}, {{"leak", 0.5F}}}, {"Adam", {"a"}, {"y"}}}),
              testing::EndsWith("not supported:\n  unsupported attribute 'leak' of Relu\n"
                                "  unsupported op Adam\n"));
  EXPECT_THAT(info_of({{"Gelu", {"x"}, {"y"}, {{"approximate", "cubic"}}}}),
              HasSubstr("not supported:\n  Gelu 'y': unsupported approximate 'cubic'"));
}

TEST_F(FuselineProgram, GuessesLargerSizesWhereAModelNeedsThem) {
  const auto bench_window_of = [&](std::int64_t taps) {
    GraphBuilder graph;
    const auto x = graph.input("x", ElementType::kFloat32, {1, 1, "n"});
    graph.output("y", graph.node("MaxPool", {x}, {{"kernel_shape", {taps}}}));
    EXPECT_TRUE(value_or_throw(graph.build()).save(folder / "pool.onnx").ok());
    return shell("fuseline bench pool.onnx --device cpu --seconds 0");
  };
  EXPECT_THAT(bench_window_of(100).out, HasSubstr("x[1,1,256]"));
  EXPECT_THAT(bench_window_of(5000).err, HasSubstr("give them with --shape"));
}

TEST_F(FuselineProgram, InfoSaysWhyTheGpuIsNotUsed) {
  EXPECT_THAT(shell("fuseline info").out, HasSubstr(why_no_gpu().empty() ? "sm_" : why_no_gpu()));
}

TEST_F(FuselineProgram, SizesCarryOverToTheOtherInputs) {
  const Finished finished =
      shell("fuseline bench block.onnx --device cpu --seconds 0 --shape x=3x5x5x32");
  EXPECT_THAT(finished.out, HasSubstr("mask[3,5,5] x[3,5,5,32]"));
}

}  // namespace
}  // namespace fuseline
