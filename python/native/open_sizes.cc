#include "python/native/open_sizes.h"

#include <utility>

#include "backends/graph_source.h"
#include "serialization/model_source.h"

namespace fuseline::python {
namespace {

enum class Verdict : std::uint8_t {
  kGeneral,    // One graph serves all sizes, the example's among them.
  kNeedsSize,  // An op needs a size itself, so a session imports the model for each shape.
  kAmbiguous,  // Two sizes must agree, and the importer cannot tell how, or guesses wrongly.
};

Verdict judge_import(const OnnxModel& onnx, const InputShapes& example) {
  try {
    Sizes sizes;
    for (const DeclaredInput& input : inputs_of(import_graph(ModelAccess::create(onnx)))) {
      bind_shape(input, example.at(input.name), sizes);
    }
    return Verdict::kGeneral;
  } catch (const SizeConflict&) {
    return Verdict::kAmbiguous;
  } catch (const UnknownSize&) {
    return Verdict::kNeedsSize;
  } catch (const Error&) {
    return Verdict::kAmbiguous;
  }
}

}  // namespace

Model fix_needed_sizes(const Model& model, const InputShapes& example) {
  OnnxModel onnx = ModelAccess::source(model).onnx;
  if (judge_import(onnx, example) == Verdict::kGeneral) return model;

  for (OnnxPort& input : onnx.graph.inputs) {
    const Extents& shape = example.at(input.name);
    input.shape.emplace(shape.begin(), shape.end());
  }
  if (judge_import(onnx, example) != Verdict::kGeneral) return model;

  for (OnnxPort& input : onnx.graph.inputs) {
    for (OnnxSize& size : *input.shape) {
      const auto fixed = std::get<std::int64_t>(std::exchange(size, std::string()));
      const Verdict verdict = judge_import(onnx, example);
      // A size of 1 that an op needs is most likely there to be squeezed.
      if (verdict == Verdict::kNeedsSize && fixed != 1) return model;
      if (verdict != Verdict::kGeneral) size = fixed;
    }
  }
  return ModelAccess::create(std::move(onnx));
}

}  // namespace fuseline::python
