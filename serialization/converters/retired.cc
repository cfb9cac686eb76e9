// Experimental ops that ONNX has dropped, and that published models still hold.
#include "graph/host_tensor.h"
#include "serialization/converters/converters.h"

namespace fuseline {
namespace {

Values convert_affine(Conversion& node) {
  Value* x = node.widened(node.input(0));
  Value* y = node.add(node.mul(x, node.number(x, node.real("alpha", 1))),
                      node.number(x, node.real("beta", 0)));
  return {node.cast(y, node.input(0)->element())};
}

// The border is left, top, right, bottom. A "scale" is the height and the width to keep.
Values convert_crop(Conversion& node) {
  Value* x = node.input(0);
  require_rank(x, 4, 4);
  const auto border = node.required<Extents>("border");
  const Extents kept = node.find<Extents>("scale").value_or(Extents());
  if (border.size() != 4) invalid("expected 4 borders, got ", border.size());
  if (!kept.empty() && kept.size() != 2) invalid("expected a scale of 2 sizes, got ", kept.size());
  for (const int i : {0, 1}) {
    const Dim inside = x->shape()[i + 2] - border[1 - i] - border[3 - i];
    x = node.slice(x, i + 2, border[1 - i], kept.empty() ? inside : kept[i]);
  }
  return {x};
}

Values convert_image_scaler(Conversion& node) {
  Value* x = node.widened(node.input(0));
  require_rank(x, 2);
  Value* y = node.mul(x, node.number(x, node.real("scale", 1)));
  if (const auto bias = node.find<std::vector<float>>("bias")) {
    require_equal(std::ssize(*bias), x->shape()[1], "the counts of biases and of channels");
    const Tensor shifts = tensor_of_reals(x->element(), {std::ssize(*bias)},
                                          std::vector<double>(bias->begin(), bias->end()));
    y = node.add(y, node.along(node.constant(shifts), 1, x->rank()));
  }
  return {node.cast(y, node.input(0)->element())};
}

}  // namespace

OpFamily retired_ops() {
  return {
      {"Affine", convert_affine, 1, "alpha beta"},
      {"Crop", convert_crop, 1, "border scale"},
      {"ImageScaler", convert_image_scaler, 1, "bias scale"},
  };
}

}  // namespace fuseline
