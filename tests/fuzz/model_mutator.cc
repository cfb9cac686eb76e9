#include "tests/fuzz/model_mutator.h"

#include <limits>
#include <random>

#include "absl/strings/str_split.h"
#include "graph/host_tensor.h"
#include "serialization/converters/converters.h"
#include "serialization/onnx/onnx_format.h"

namespace fuseline {
namespace {

class ModelMutator {
 public:
  explicit ModelMutator(unsigned seed) : random_(seed) {}

  void mutate(OnnxModel& model) {
    if (one_in(30)) {
      model.opsets[""] = 1 + below(kNewestOpset);
    } else if (!model.functions.empty() && one_in(2)) {
      mutate(any_of(model.functions).second.body);
    } else {
      mutate(model.graph);
    }
  }

 private:
  std::int64_t below(std::size_t limit) { return static_cast<std::int64_t>(random_() % limit); }
  bool one_in(int odds) { return below(odds) == 0; }
  template <class Items>
  auto any_of(Items& items) -> decltype(*items.begin()) {
    return *std::next(items.begin(), below(items.size()));
  }

  // Mostly small, and else next to a power of two or at an end of the range.
  std::int64_t any_integer() {
    using Limits = std::numeric_limits<std::int64_t>;
    if (!one_in(5)) return one_in(4) ? -1 - below(4) : below(6);
    if (one_in(4)) return one_in(2) ? Limits::max() : Limits::min();
    const std::int64_t size = (std::int64_t{1} << below(63)) + below(3) - 1;
    return one_in(4) ? -size : size;
  }

  float any_real() {
    if (one_in(8)) return one_in(2) ? NAN : INFINITY;
    return static_cast<float>(any_integer()) / (one_in(2) ? 1.0F : 4.0F);
  }

  ElementType any_type() {
    return static_cast<ElementType>(below(static_cast<int>(ElementType::kFloat64) + 1));
  }

  Tensor any_tensor(ElementType type, const Extents& shape) {
    Tensor tensor = host_tensor(type, shape);
    for (std::int64_t i = 0; i < tensor.size(); ++i) set_integer(tensor, i, below(4));
    change_element(tensor);
    return tensor;
  }

  void change_element(const Tensor& tensor) {
    if (tensor.size() == 0) return;
    if (is_real(tensor.type())) {
      set_real(tensor, below(tensor.size()), any_real());
    } else {
      set_integer(tensor, below(tensor.size()), any_integer());
    }
  }

  // An existing value's name, or that of a new small constant.
  std::string any_value(OnnxGraph& graph) {
    if (!graph.inputs.empty() && one_in(3)) return any_of(graph.inputs).name;
    if (!graph.outputs.empty() && one_in(2)) return any_of(graph.outputs).name;
    if (!graph.initializers.empty() && one_in(2)) return any_of(graph.initializers).first;
    Extents shape(one_in(2) ? 1 : below(5));
    for (std::int64_t& size : shape) size = below(4);
    std::string name = absl::StrCat("c", below(1000));
    graph.initializers[name] =
        any_tensor(one_in(2) ? ElementType::kInt64 : ElementType::kFloat32, shape);
    return name;
  }

  void mutate(OnnxGraph& graph) {
    const std::int64_t choice = below(8);
    if (choice < 2 && !graph.inputs.empty()) {
      change_input(graph);
    } else if (choice < 3 && !graph.initializers.empty()) {
      change_element(any_of(graph.initializers).second);
    } else if (choice < 7 && !graph.nodes.empty()) {
      change_node(any_of(graph.nodes), graph);
    } else if (!graph.outputs.empty()) {
      append_node(graph);
    }
  }

  void change_input(OnnxGraph& graph) {
    OnnxPort& input = any_of(graph.inputs);
    if (!input.shape) input.shape.emplace();
    std::vector<OnnxSize>& shape = *input.shape;
    const std::int64_t choice = below(7);
    if (choice == 0) {
      input.element = any_type();
    } else if (choice < 3) {
      make_constant(input, graph);
    } else if (choice == 3 || shape.empty()) {
      shape.resize(below(6), OnnxSize(below(4)));
    } else {
      any_of(shape) = choice == 4 ? OnnxSize(one_in(2) ? "n" : "m") : OnnxSize(any_integer());
    }
  }

  // The initializer hides the input.
  void make_constant(const OnnxPort& input, OnnxGraph& graph) {
    constexpr std::int64_t kMostElements = 512;
    Extents shape;
    for (const OnnxSize& size : *input.shape) {
      const auto* fixed = std::get_if<std::int64_t>(&size);
      shape.push_back(fixed != nullptr ? *fixed : below(4));
    }
    if (input.element && element_count(shape) <= kMostElements) {
      graph.initializers[input.name] = any_tensor(*input.element, shape);
    }
  }

  void change_node(OnnxNode& node, OnnxGraph& graph) {
    const std::int64_t choice = below(8);
    if (choice < 3 && !node.attributes.empty()) {
      change_attribute(any_of(node.attributes).second);
    } else if (choice < 5) {
      add_attribute(node);
    } else if (choice < 7 && !node.inputs.empty()) {
      any_of(node.inputs) = one_in(6) ? "" : any_value(graph);
    } else {
      node.inputs.push_back(any_value(graph));
    }
  }

  void change_attribute(OnnxAttribute& attribute) {
    if (auto* subgraph = std::get_if<std::shared_ptr<const OnnxGraph>>(&attribute)) {
      OnnxGraph copy = **subgraph;
      mutate(copy);
      *subgraph = std::make_shared<const OnnxGraph>(std::move(copy));
    } else if (auto* list = std::get_if<Extents>(&attribute)) {
      if (one_in(4)) list->resize(below(7), 1);
      if (!list->empty()) any_of(*list) = any_integer();
    } else if (const auto* tensor = std::get_if<Tensor>(&attribute)) {
      change_element(*tensor);
    } else if (std::holds_alternative<float>(attribute)) {
      attribute = any_real();
    } else if (std::holds_alternative<std::int64_t>(attribute)) {
      attribute = any_integer();
    }
  }

  void add_attribute(OnnxNode& node) {
    const OpSupport* support = find_support(node);
    if (support == nullptr) return;
    const std::vector<std::string> names = absl::StrSplit(support->attributes, ' ');
    const std::array<OnnxAttribute, 3> kinds = {std::int64_t{0}, 0.0F, Extents(below(5), 1)};
    OnnxAttribute attribute = any_of(kinds);
    change_attribute(attribute);
    if (const std::string& name = any_of(names); !name.empty()) node.attributes[name] = attribute;
  }

  // Feeds an output through a new node, or through a copy of one.
  void append_node(OnnxGraph& graph) {
    OnnxNode node;
    if (!graph.nodes.empty() && one_in(4)) {
      node = any_of(graph.nodes);
    } else {
      const auto& [name, support] = any_of(supported_ops());
      node.op = support.op;
      if (name != node.op) node.domain = name.substr(0, name.rfind('.'));
      node.inputs.resize(std::min<std::int64_t>(support.most_inputs, 2 + below(2)));
      for (std::string& input : node.inputs) input = any_value(graph);
    }
    OnnxPort& output = any_of(graph.outputs);
    if (!node.inputs.empty()) node.inputs.front() = output.name;
    output = {absl::StrCat("v", below(1000))};
    node.outputs = {output.name};
    graph.nodes.push_back(std::move(node));
  }

  std::mt19937_64 random_;
};

}  // namespace

std::string mutated_model(std::string_view bytes, unsigned seed) {
  try {
    Refusals refusals;
    OnnxModel model = parse_model(bytes, refusals);
    ModelMutator(seed).mutate(model);
    return serialize_model(model);
  } catch (const Error&) {
    return {};
  }
}

}  // namespace fuseline
