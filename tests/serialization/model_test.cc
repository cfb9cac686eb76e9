#include "fuseline/model.h"

#include <fstream>

#include "absl/strings/str_replace.h"
#include "fuseline/graph_builder.h"
#include "fuseline/session.h"
#include "graph/interpret.h"
#include "onnx_schema.pb.h"
#include "serialization/arrays/arrays.h"
#include "serialization/converters/converters.h"
#include "serialization/files/files.h"
#include "serialization/import/import_limits.h"
#include "tests/serialization/support.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

using namespace std::string_literals;

std::string load_failure(const std::filesystem::path& path) {
  return std::string(Model::load(path).status().message());
}

std::vector<double> first_output(const Model& model, const Tensor& input) {
  const InputFacts facts = {.shapes = {{model.input_names()[0], input.shape()}}};
  return reals_of(interpret(import_graph(model, facts), {&input, 1}, {})[0]);
}

// y = x + w, where w is {10, 20}.
proto::ModelProto sum_message() {
  proto::ModelProto message;
  message.ParseFromString(serialize_model({.graph = {{float_port("x", {2})},
                                                     {{"y"}},
                                                     {{"w", floats({2}, {10, 20})}},
                                                     {{"Add", {"x", "w"}, {"y"}}}},
                                           .opsets = {{"", 21}}}));
  return message;
}

// Writes that model into `folder`, with w at offset 4 of the file `location`.
std::filesystem::path write_with_external_data(const std::filesystem::path& folder,
                                               const std::string& location) {
  proto::ModelProto message = sum_message();
  proto::TensorProto& weight = *message.mutable_graph()->mutable_initializer(0);
  replace_file(folder / "weights", "skip" + weight.raw_data());
  weight.clear_raw_data();
  weight.set_data_location(proto::TensorProto::EXTERNAL);
  for (const auto& [key, value] : {std::pair("location", location), std::pair("offset", "4"s)}) {
    proto::StringStringEntryProto& entry = *weight.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  }
  replace_file(folder / "model.onnx", message.SerializeAsString());
  return folder / "model.onnx";
}

TEST(Model, ABuiltModelSurvivesSaving) {
  GraphBuilder graph;
  const auto x = graph.input("x", ElementType::kFloat32, {"rows", 2});
  const auto product = graph.node("MatMul", {x, graph.constant(floats({2, 2}, {1, 0, 1, -1}))});
  const auto swapped = graph.node("Transpose", {product}, {{"perm", {1, 0}}});
  graph.output("y", graph.node("LeakyRelu", {swapped}, {{"alpha", 0.5}}));
  const auto path = fresh_folder() / "model.onnx";
  ASSERT_TRUE(value_or_throw(graph.build()).save(path).ok());

  const Model model = value_or_throw(Model::load(path));
  EXPECT_THAT(model.output_names(), ElementsAre("y"));
  EXPECT_EQ(import_graph(model).outputs()[0]->type().to_string(), "float32[2,rows]");
  EXPECT_THAT(first_output(model, floats({2, 2}, {1, 2, 3, 4})), ElementsAre(3, 7, -1, -2));
}

TEST(Model, ABuiltModelStatesItsOutputsEvenIfItsInputsDecideTheGraph) {
  GraphBuilder graph;
  const auto x = graph.input("x", ElementType::kFloat16, {"rows", 3});
  const auto axes = graph.input("axes", ElementType::kInt64, {1});
  graph.output("y", graph.node("Unsqueeze", {graph.node("Squeeze", {x}), axes}));
  const Model model = value_or_throw(graph.build());
  const OnnxPort& y = ModelAccess::source(model).onnx.graph.outputs[0];
  EXPECT_EQ(y.element, ElementType::kFloat16);
  EXPECT_EQ(y.shape, std::vector<OnnxSize>(3, ""));
}

TEST(Model, TheBuilderReportsMistakes) {
  GraphBuilder graph;
  const auto x = graph.input("x", ElementType::kFloat32, {3});
  graph.output("y", graph.node("Add", {x, graph.constant(floats({2}, {1, 2}))}));
  EXPECT_THAT(std::string(graph.build().status().message()),
              AllOf(HasSubstr("Add"), HasSubstr("3 and 2")));
  graph.constant(Tensor::borrow(ElementType::kFloat32, {2}, nullptr));
  EXPECT_EQ(graph.build().status().message(), "a constant has null data");
}

TEST(Model, NamesEverythingUnsupportedAtOnce) {
  const OnnxGraph branch = {.outputs = {{"c"}}, .nodes = {{"Adam", {"x"}, {"c"}}}};
  const OnnxGraph graph = {
      .inputs = {float_port("x", {2})},
      .outputs = {{"y"}},
      .nodes = {{"ImageDecoder", {"x"}, {"a"}},
                {.op = "Relu", .inputs = {"x"}, .outputs = {"b"}, .domain = "com.example"},
                {"Relu", {"x"}, {"d"}, {{"leak", 0.5F}}},
                {"Cast", {"x"}, {"e"}, {{"to", 8}}},
                {"If", {"x"}, {"y"}, {{"then_branch", graph_attribute(branch)}}}}};
  EXPECT_THAT(
      failure_of([&] { model_of(graph); }),
      AllOf(HasSubstr("op ImageDecoder"), HasSubstr("op com.example.Relu"), HasSubstr("op Adam"),
            HasSubstr("attribute 'leak' of Relu"), HasSubstr("type string")));
}

TEST(Model, SaysWhatAWrongFileIs) {
  const auto path = fresh_folder() / "model.onnx";
  EXPECT_THAT(load_failure(path), HasSubstr("model.onnx: cannot open the file: No such file"));
  const std::map<std::string, std::string> kinds = {
      {"", "empty"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {"\n<!DOCTYPE html><html>", "HTML page"},
      {"\xEF\xBB\xBF<!-- saved -->\r\n<html>", "HTML page"},
      {"Entry not found\n", "text that begins 'Entry not found'"},
      {"PK\3\4....archive/data.pkl", "PyTorch checkpoint"},
      {"\x50\0\0\0\0\0\0\0{\"weight\":"s, "safetensors"}};
  for (const auto& [contents, kind] : kinds) {
    replace_file(path, contents);
    EXPECT_THAT(load_failure(path), HasSubstr(kind));
  }
}

TEST(Model, IsNotMistakenForAnotherFormat) {
  proto::ModelProto message = sum_message();
  message.set_producer_name("ORTModule");
  const auto path = fresh_folder() / "model.onnx";
  replace_file(path, message.SerializeAsString());
  EXPECT_EQ(load_failure(path), "");
}

TEST(Model, RefusesEveryTruncation) {
  const std::string bytes = sum_message().SerializeAsString();
  const auto whole = std::as_bytes(std::span(bytes));
  EXPECT_TRUE(Model::from_bytes(whole).ok());
  for (std::size_t size = 1; size < whole.size(); ++size) {
    EXPECT_THAT(Model::from_bytes(whole.first(size)).status().ToString(), HasSubstr("truncated"));
  }
}

TEST(Model, ATensorCannotClaimMoreThanItHolds) {
  proto::ModelProto message = sum_message();
  message.mutable_graph()->mutable_initializer(0)->set_dims(0, 1LL << 40);
  const std::string bytes = message.SerializeAsString();
  EXPECT_THAT(Model::from_bytes(std::as_bytes(std::span(bytes))).status().ToString(),
              HasSubstr("tensor 'w': float32[1099511627776] does not match the 8 bytes"));
}

TEST(Model, ExternalDataStaysInsideTheFolder) {
  const auto outer = fresh_folder();
  const auto folder = outer / "inner";
  std::filesystem::create_directory(folder);
  const Model model = value_or_throw(Model::load(write_with_external_data(folder, "./weights")));
  EXPECT_THAT(first_output(model, floats({2}, {1, 2})), ElementsAre(11, 22));

  std::filesystem::copy(folder / "weights", outer / "secret");
  std::filesystem::create_symlink(outer / "secret", folder / "link");
  for (const std::string& location : {"../secret"s, (outer / "secret").string(), "link"s}) {
    EXPECT_THAT(load_failure(write_with_external_data(folder, location)),
                HasSubstr("inside the model's folder"));
  }
  EXPECT_THAT(load_failure(write_with_external_data(folder, "gone")),
              HasSubstr("gone: this external data file is missing"));
  replace_file(folder / "short", "12345678");
  EXPECT_THAT(load_failure(write_with_external_data(folder, "short")), HasSubstr("too few"));
}

// There each file is a link into one folder of blobs.
TEST(Model, ExternalDataMayBeInAHubsCache) {
  const auto cache = fresh_folder();
  std::filesystem::create_directory(cache / "blobs");
  std::filesystem::create_directory(cache / "snapshot");
  write_with_external_data(cache / "blobs", "model.data");
  std::filesystem::create_symlink("../blobs/model.onnx", cache / "snapshot/model.onnx");
  std::filesystem::create_symlink("../blobs/weights", cache / "snapshot/model.data");
  const Model model = value_or_throw(Model::load(cache / "snapshot/model.onnx"));
  EXPECT_THAT(first_output(model, floats({2}, {1, 2})), ElementsAre(11, 22));
}

TEST(Model, TensorsCannotClaimOneFileWithoutEnd) {
  const auto path = write_with_external_data(fresh_folder(), "weights");
  proto::ModelProto message;
  message.ParseFromString(read_file(path));
  const auto failure_with_copies = [&](int count) {
    for (int i = message.graph().initializer_size(); i < count; ++i) {
      proto::TensorProto& copy = *message.mutable_graph()->add_initializer();
      copy = message.graph().initializer(0);
      copy.set_name(absl::StrCat("tied", i));
    }
    replace_file(path, message.SerializeAsString());
    return load_failure(path);
  };
  EXPECT_EQ(failure_with_copies(8), "");
  EXPECT_THAT(failure_with_copies(200), HasSubstr("more than 64 times the file's 12 bytes"));
}

// The file is sparse, but the tensor takes its 2 GiB of memory.
TEST(Model, WeightsMayPassTwoGigabytes) {
  REQUIRE_LARGE_TESTS();
  constexpr std::int64_t kRows = (1 << 28) + 3;
  const auto path = write_with_external_data(fresh_folder(), "weights");
  proto::ModelProto message;
  message.ParseFromString(read_file(path));
  proto::GraphProto& graph = *message.mutable_graph();
  graph.mutable_initializer(0)->set_dims(0, kRows);
  graph.mutable_initializer(0)->add_dims(2);
  graph.mutable_input(0)->mutable_type()->mutable_tensor_type()->set_elem_type(
      proto::TensorProto::INT64);
  graph.mutable_node(0)->set_op_type("Gather");
  graph.mutable_node(0)->mutable_input()->SwapElements(0, 1);
  replace_file(path, message.SerializeAsString());
  const auto weights = path.parent_path() / "weights";
  const std::string row = read_file(weights).substr(4);
  std::fstream(weights, std::ios::in | std::ios::out).seekp(4 + (kRows - 1) * 8) << row;

  const Session session = value_or_throw(Session::create(value_or_throw(Model::load(path))));
  std::filesystem::remove(weights);
  const Tensors outputs = value_or_throw(session.run({{"x", int64s({2}, {kRows - 2, kRows - 1})}}));
  EXPECT_THAT(reals_of(outputs.at("y")), ElementsAre(0, 0, 10, 20));
}

TEST(Model, AnInitializerIsNotAnInput) {
  proto::ModelProto message = sum_message();
  message.mutable_graph()->add_input()->set_name("w");
  const auto folder = fresh_folder();
  replace_file(folder / "model.onnx", message.SerializeAsString());
  EXPECT_THAT(value_or_throw(Model::load(folder / "model.onnx")).input_names(), ElementsAre("x"));

  proto::TensorProto halves;
  halves.set_data_type(proto::TensorProto::FLOAT16);
  halves.add_int32_data(0x3E00);
  replace_file(folder / "half.pb", halves.SerializeAsString());
  EXPECT_THAT(reals_of(read_array(folder / "half.pb")), ElementsAre(1.5));
}

CONFORMANCE_TEST(Model, AnInputWithAnInitializerMayBeFed) {
  proto::ModelProto message = sum_message();
  message.mutable_graph()->add_input()->set_name("w");
  const auto path = fresh_folder() / "model.onnx";
  replace_file(path, message.SerializeAsString());
  ASSERT_TRUE(value_or_throw(Model::load(path)).save(path).ok());
  const Model model = value_or_throw(Model::load(path));
  EXPECT_THAT(model.optional_input_names(), ElementsAre("w"));
  EXPECT_EQ(import_graph(model).inputs().size(), 1) << "unless it is fed, it is a constant";

  const Session session = value_or_throw(Session::create(model, {.device = device_of_test()}));
  const Tensor x = floats({2}, {1, 2});
  const auto sum = [&](const Tensors& inputs) {
    return reals_of(value_or_throw(session.run(inputs)).at("y"));
  };
  EXPECT_THAT(sum({{"x", x}, {"w", x}}), ElementsAre(2, 4));
  EXPECT_THAT(sum({{"x", x}}), ElementsAre(11, 22));
  EXPECT_THAT(sum({{"x", x}, {"w", floats({2}, {5, 5})}}), ElementsAre(6, 7));
  EXPECT_THAT(failure_of([&] { sum({{"w", x}}); }), HasSubstr("input 'x' is missing"));
  EXPECT_THAT(failure_of([&] { sum({{"x", x}, {"w", floats({1}, {5})}}); }),
              HasSubstr("input 'w' has shape [1]"));
}

TEST(Model, IsNotSavedOverItsExternalData) {
  const auto path = write_with_external_data(fresh_folder(), "weights");
  EXPECT_THAT(value_or_throw(Model::load(path)).save(path.parent_path() / "weights").ToString(),
              HasSubstr("it is the model's external data"));
  EXPECT_EQ(load_failure(path), "");
}

TEST(Model, NodesMayComeInAnyOrder) {
  OnnxGraph graph = {
      .inputs = {float_port("x", {1})},
      .outputs = {{"y"}},
      .nodes = {{"Add", {"b", "a"}, {"y"}}, {"Mul", {"a", "a"}, {"b"}}, {"Neg", {"x"}, {"a"}}}};
  EXPECT_THAT(first_output(model_of(graph), floats({1}, {3})), ElementsAre(6));
  const auto failure_reading = [&](const char* name) {
    graph.nodes.back().inputs = {name};
    return failure_of([&] { model_of(graph); });
  };
  EXPECT_THAT(failure_reading("b"), HasSubstr("cycle"));
  EXPECT_THAT(failure_reading("z"), HasSubstr("'z' is used but never defined"));
  graph.nodes.push_back({"Neg", {"x"}, {"a"}});
  EXPECT_THAT(failure_reading("x"), HasSubstr("'a' is defined twice"));
}

TEST(Model, TheManualListsTheSupportedOps) {
  const std::string manual = read_file(FUSELINE_SOURCE_DIR "/docs/operators.md");
  std::string table = "| op | attributes | limits |\n| --- | --- | --- |\n";
  for (const auto& [op, support] : supported_ops()) {
    absl::StrAppend(&table, "| ", op, " | ", absl::StrReplaceAll(support.attributes, {{" ", ", "}}),
                    " | ", support.limits, " |\n");
  }
  EXPECT_TRUE(manual.ends_with(table)) << "docs/operators.md must end with:\n" << table;
  EXPECT_THAT(manual, HasSubstr(absl::StrCat("opsets 7 to ", kNewestOpset)));
}

}  // namespace
}  // namespace fuseline
