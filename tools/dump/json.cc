#include <nlohmann/json.hpp>
#include <unordered_map>

#include "tools/dump/dump.h"

namespace fuseline {
namespace {

using Json = nlohmann::ordered_json;

// Nodes and values each have numbers, which are unique across regions.
class JsonWriter {
 public:
  explicit JsonWriter(const ModuleNames& modules) : modules_(modules) {}

  Json graph_json(const Graph& graph) {
    Json json = {{"inputs", Json::array()}, {"nodes", Json::array()}, {"outputs", Json::array()}};
    for (const Value* input : graph.inputs()) {
      json["inputs"].push_back(named_value(graph.input_names()[input->index()], input));
    }
    for (const Node* node : graph.nodes()) json["nodes"].push_back(node_json(*node));
    for (std::size_t i = 0; i < graph.outputs().size(); ++i) {
      json["outputs"].push_back(named_value(graph.output_names()[i], graph.outputs()[i]));
    }
    return json;
  }

  Json plan_json(const PlanSummary& plan) {
    Json json = {{"launches", count_launches(plan)},
                 {"workspace_bytes", plan.workspace_bytes},
                 {"steps", Json::array()},
                 {"slices", Json::array()}};
    for (const PlanSummary::Step& step : plan.steps) {
      json["steps"].push_back({{"action", step.action},
                               {"detail", step.detail},
                               {"device", step.device == Device::kCuda ? "cuda" : "cpu"},
                               {"is_launch", step.is_launch},
                               {"node", step.node != nullptr ? Json(id_of(step.node)) : Json()}});
    }
    for (const ArenaSlice& slice : plan.slices) {
      json["slices"].push_back({{"node", id_of(slice.owner)},
                                {"is_scratch", slice.is_scratch},
                                {"offset", slice.offset},
                                {"bytes", slice.bytes},
                                {"first", slice.first},
                                {"last", slice.last}});
    }
    return json;
  }

 private:
  std::size_t id_of(const Node* node) {
    return nodes_.try_emplace(node, nodes_.size()).first->second;
  }
  std::size_t id_of(const Value* value) {
    return values_.try_emplace(value, values_.size()).first->second;
  }

  Json value_json(const Value* value) {
    return {{"value", id_of(value)}, {"type", value->type().to_string()}};
  }

  Json named_value(const std::string& name, const Value* value) {
    Json json = {{"name", name}};
    json.update(value_json(value));
    return json;
  }

  Json node_json(const Node& node) {
    Json json = {
        {"id", id_of(&node)},  {"op", node.op().name()},    {"attributes", node.op().attributes()},
        {"name", node.name()}, {"operands", Json::array()}, {"results", Json::array()}};
    if (const std::string module = modules_.of(node); !module.empty()) json["module"] = module;
    for (const Value* operand : node.operands()) json["operands"].push_back(id_of(operand));
    for (const Value* result : node.results()) json["results"].push_back(value_json(result));
    for (const Graph* region : node.op().regions()) json["regions"].push_back(graph_json(*region));
    return json;
  }

  const ModuleNames& modules_;
  std::unordered_map<const Node*, std::size_t> nodes_;
  std::unordered_map<const Value*, std::size_t> values_;
};

}  // namespace

std::string to_json(const Dump& dump) {
  JsonWriter writer(dump.modules);
  const Json graph = writer.graph_json(dump.graph);
  Json json = {{"stage", dump.stage}};
  if (!dump.target.empty()) json["target"] = dump.target;
  if (dump.plan) {
    json["shapes"] = dump.input_shapes;
    json.update(writer.plan_json(*dump.plan));
  }
  json["remarks"] = Json::array();
  for (const Remark& remark : dump.remarks) {
    json["remarks"].push_back({{"node", remark.node}, {"text", remark.text}});
  }
  json.update(graph);
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace fuseline
