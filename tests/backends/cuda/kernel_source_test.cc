// What a kernel's source depends on: neither a model's weights, nor its names.
#include <gmock/gmock.h>

#include <set>

#include "examples/models.h"
#include "serialization/model_source.h"
#include "tests/backends/cuda/plans.h"
#include "tests/support/pair_blocks.h"
#include "tests/support/recurrent_models.h"

namespace fuseline {
namespace {

std::set<std::string> kernel_sources(Graph graph, const PassOptions& options) {
  optimize(graph, options);
  std::set<std::string> sources;
  for (const auto& kernel : cuda::kernels_of(graph, options)) sources.insert(kernel->source);
  return sources;
}

std::vector<PassOptions> every_gpu_setting() {
  return {{.target = Target::h100()},
          {.target = Target::h100(), .precision = Precision::kStrict},
          {.target = Target::h100(), .fusion = false},
          {.target = Target::a100()}};
}

// As in a trained model, each block's weights have a magnitude of their own.
Graph pair_stack(ElementType type, int count) {
  PairBlocks blocks({.type = type, .width = 64, .hidden = 64, .biases = true, .gate_last = true});
  Value* x = blocks.x();
  for (int block = 0; block < count; ++block) {
    x = blocks.transition(blocks.triangle(x), PointwiseKind::kSilu, 128);
    x = blocks.builder().add(x, blocks.linear(blocks.layer_norm(x), 64, 1.0 / (1 + block)));
  }
  return blocks.finish(x);
}

TEST(KernelSource, BlocksThatDifferOnlyInWeightsCompileOnce) {
  for (const ElementType type : {ElementType::kFloat32, ElementType::kBFloat16}) {
    for (const PassOptions& options : every_gpu_setting()) {
      EXPECT_EQ(kernel_sources(pair_stack(type, 9), options).size(),
                kernel_sources(pair_stack(type, 3), options).size())
          << name_of(type) << " on " << options.target.name;
    }
  }
}

// Marks the name of every node, value and size.
Model with_marked_names(const Model& model, const std::string& mark) {
  OnnxModel onnx = ModelAccess::source(model).onnx;
  OnnxGraph& graph = onnx.graph;
  const auto rename = [&](std::string& name) { name.insert(0, name.empty() ? "" : mark); };
  for (OnnxPort& port : graph.outputs) rename(port.name);
  for (OnnxPort& port : graph.inputs) {
    rename(port.name);
    for (OnnxSize& size : *port.shape) {
      if (auto* symbol = std::get_if<std::string>(&size)) rename(*symbol);
    }
  }
  for (const auto& [name, tensor] : std::exchange(graph.initializers, {})) {
    graph.initializers[mark + name] = tensor;
  }
  for (OnnxNode& node : graph.nodes) {
    node.name = mark + node.op;
    std::ranges::for_each(node.inputs, rename);
    std::ranges::for_each(node.outputs, rename);
  }
  return ModelAccess::create(std::move(onnx));
}

TEST(KernelSource, HoldsNoNameFromTheModel) {
  for (const Model& model :
       {value_or_throw(examples::triangle_block(64, 64)), StackModel().build()}) {
    for (const PassOptions& options : every_gpu_setting()) {
      const auto plain = kernel_sources(import_graph(model), options);
      EXPECT_FALSE(plain.empty());
      EXPECT_EQ(kernel_sources(import_graph(with_marked_names(model, "*/\n#error ")), options),
                plain);
    }
  }
}

}  // namespace
}  // namespace fuseline
