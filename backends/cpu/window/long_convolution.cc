#include "backends/cpu/onednn.h"
#include "backends/cpu/window/convolution.h"
#include "passes/windows/convolution_tree.h"

namespace fuseline::cpu {

bool is_long_convolution(const Node& node) {
  // The parts cost copies, which the common layers of up to 910 channels and 9 taps are spared.
  return summed_terms(*node.as<Convolution>(), node.operand(1)) > 2 * kLongestLibrarySum;
}

Lowering lower_long_convolution(const Node& node) {
  const Convolution& op = *node.as<Convolution>();
  return lower_graph(graph_of(node, [&](Builder& builder, const Values& operands) -> Values {
    const auto leaf = [&](const Convolution& part, Value* x, Value* weights) {
      return summed_terms(part, weights) <= kLongestLibrarySum ? builder.emit(part, {x, weights})
                                                               : nullptr;
    };
    return {convolve_in_parts(builder, leaf, op, operands[0], operands[1])};
  }));
}

}  // namespace fuseline::cpu
