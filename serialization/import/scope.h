#pragma once

#include <string>

#include "absl/container/flat_hash_map.h"
#include "serialization/import/import_budget.h"
#include "serialization/import/region.h"
#include "serialization/onnx/onnx_model.h"

namespace fuseline {

// The import of one ONNX graph, subgraph or function body: its names, and the walk over its nodes.
class Scope {
 public:
  // Adds the model's nodes to `region`, and returns its outputs.
  static Values import_model(const OnnxModel& model, Region& region, const Values& inputs);

  // Adds a subgraph, which sees this scope's names, to `region`: this scope's, or one inside it.
  Values import_subgraph(const OnnxGraph& subgraph, const Values& arguments, Region& region) const;

  [[nodiscard]] Region& region() const { return region_; }
  [[nodiscard]] int opset() const { return opset_; }
  // Follows a reference to an attribute of the function's call. Null if the call lacks it.
  [[nodiscard]] const OnnxAttribute* resolve(const OnnxAttribute& attribute) const;
  // Throws if the import has passed its limits. It is called after each node, so only a converter
  // that repeats a step for each of many inputs needs to.
  void require_within_limits() const;
  // A number that the import has not given before. It follows from `label` and from how often that
  // has been asked for, and not from what else has been imported.
  [[nodiscard]] std::uint64_t number_for(const std::string& label) const;

 private:
  // What all scopes of one import share.
  struct Shared {
    const OnnxModel& model;
    ImportBudget budget;
    absl::flat_hash_map<std::string, std::uint64_t> numbers_given;
  };

  Scope(Shared& shared, Region& region, int opset, int depth);

  Values import_body(const OnnxGraph& body, const Values& arguments);
  void import_node(const OnnxNode& node);
  [[nodiscard]] Values call(const OnnxFunction& function, const OnnxNode& node,
                            Values arguments) const;
  [[nodiscard]] Value* look_up(const std::string& name) const;

  Shared& shared_;
  Region& region_;
  int opset_;
  int depth_;
  const Scope* outer_ = nullptr;
  OnnxAttributes call_attributes_;
  // Null for a function's input that is left out.
  absl::flat_hash_map<std::string, Value*> values_;
};

}  // namespace fuseline
