#include "ops/regions.h"

#include "absl/strings/str_format.h"
#include "graph/host_tensor.h"
#include "graph/interrupt.h"

namespace fuseline {
namespace {

template <class T>
void align_regions(const AlignRegions& op, const Evaluation& evaluation) {
  const Tensor& images = evaluation.operands[0];
  const Tensor& result = evaluation.results[0];
  const Extents& shape = images.shape();
  const std::int64_t bins = op.bins[0] * op.bins[1];
  for (std::int64_t i = 0, count = result.size(); i < count; ++i) {
    poll_interrupt();
    const std::int64_t region = i / bins / shape[1];
    const std::int64_t image = integer_at(evaluation.operands[2], region);
    AlignRegions::require_image(image, shape[0]);
    const T* edges = evaluation.operands[1].values<T>().data() + 4 * region;
    const std::int64_t plane = image * shape[1] + i / bins % shape[1];
    scalar::pool_bin<1, T>(
        {op.axis(0, shape), edges[1], edges[3], op.scale, i % bins / op.bins[1]},
        {op.axis(1, shape), edges[0], edges[2], op.scale, i % op.bins[1]}, op.takes_maximum,
        [&](int /*channel*/, std::int64_t row, std::int64_t column) {
          return static_cast<T>(real_at(images, (plane * shape[2] + row) * shape[3] + column));
        },
        [&](int /*channel*/, T value) { set_real(result, i, value); });
  }
}

}  // namespace

void AlignRegions::require_image(std::int64_t image, std::int64_t images) {
  if (image < 0 || image >= images) {
    invalid("image ", image, " is out of range for a batch of ", images);
  }
}

std::string AlignRegions::attributes() const {
  return absl::StrFormat("bins=%dx%d samples=%d scale=%.9g%s%s", bins[0], bins[1], samples, scale,
                         is_half_pixel ? " half pixel" : "", takes_maximum ? " max" : "");
}

Types AlignRegions::infer(const Types& operands) const {
  constexpr std::int64_t kMostSamples = 1 << 10;  // A bin is pooled without a pause.
  require_operand_count(operands, 3);
  const Type& images = operands[0];
  const Type& regions = operands[1];
  if (images.rank() != 4 || regions.rank() != 2 || operands[2].rank() != 1) {
    invalid("expected images, regions and indices of 4, 2 and 1 axes, got ",
            to_string(images.shape), ", ", to_string(regions.shape), " and ",
            to_string(operands[2].shape));
  }
  require_real(images);
  require_same_element(regions, {is_half(images.element) ? ElementType::kFloat32 : images.element});
  require_same_element(operands[2], {ElementType::kInt64});
  require_equal(regions.shape[1], 4, "the numbers that make a region");
  require_equal(regions.shape[0], operands[2].shape[0], "the counts of regions and of indices");
  if (bins[0] < 1 || bins[1] < 1 || samples < 0) {
    invalid("the output's size or sampling_ratio is not possible");
  }
  if (samples > kMostSamples) unsupported("sampling_ratio is over ", kMostSamples);
  return {{images.element, {regions.shape[0], images.shape[1], bins[0], bins[1]}}};
}

void AlignRegions::evaluate(const Evaluation& evaluation) const {
  if (evaluation.operands[1].type() == ElementType::kFloat64) {
    align_regions<double>(*this, evaluation);
  } else {
    align_regions<float>(*this, evaluation);
  }
}

}  // namespace fuseline
