#include "graph/interpret.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "graph/host_tensor.h"
#include "graph/interrupt.h"

namespace fuseline {

std::vector<Tensor> interpret(const Op& op, std::span<const Tensor> operands, const Types& results,
                              const Sizes& sizes) {
  poll_interrupt();
  std::vector<Tensor> tensors;
  tensors.reserve(results.size());
  for (const Type& type : results) {
    tensors.push_back(host_tensor(type.element, evaluate(type.shape, sizes)));
  }
  // Beside an axis of size 0 the others may be of any length, too long to walk.
  if (std::ranges::any_of(tensors, &Tensor::size)) op.evaluate({operands, tensors, sizes});
  return tensors;
}

std::vector<Tensor> interpret(const Graph& graph, std::span<const Tensor> inputs,
                              const Sizes& sizes) {
  struct Live {
    Tensor tensor;
    std::size_t uses_left;
  };
  std::unordered_map<const Value*, Live> live;
  const auto define = [&](const Values& values, std::span<const Tensor> tensors) {
    for (const Value* value : values) {
      live[value] = {tensors[value->index()], value->users().size()};
    }
  };
  const auto take = [&](const Values& values) {
    std::vector<Tensor> tensors;
    for (const Value* value : values) {
      tensors.push_back(live.at(value).tensor);
      if (!value->is_output() && --live.at(value).uses_left == 0) live.erase(value);
    }
    return tensors;
  };
  define(graph.inputs(), inputs);
  for (const Node* node : graph.nodes()) {
    define(node->results(),
           interpret(node->op(), take(node->operands()), types_of(node->results()), sizes));
  }
  return take(graph.outputs());
}

void copy_tensors(std::span<const Tensor> from, std::span<const Tensor> to) {
  for (std::size_t i = 0; i < to.size(); ++i) {
    if (to[i].size() > 0) std::memmove(to[i].data(), from[i].data(), to[i].size_bytes());
  }
}

}  // namespace fuseline
