// The body of a FusionKind::kProjection node, sorted into the parts that a kernel runs in turn.
//
// Every value has the same rank. Its last axis is its channels, and the others are the rows, or 1
// where it is broadcast. Beside the products, a body holds elementwise ops and these leaves:
//   - inputs and constants, of one channel or of full width;
//   - a Reshape of a SizeValue, on GPUs;
//   - FromPlanes of an input, in a prologue;
//   - one Normalize in each prologue at most.
// An output is a full-width value of a section, or ToPlanes of one.
#pragma once

#include <vector>

#include "graph/graph.h"

namespace fuseline {

struct ProjectionBody {
  // A prologue, which ends in the left operand of one or more products.
  struct Branch {
    Value* operand;
    const Node* normalize;  // Or null.
  };

  struct Product {
    Value* result;
    int branch;
    const Tensor* weight;  // [K, M]
  };

  // Products of one width, and the outputs that depend on them. Sections share no product.
  struct Section {
    std::int64_t width;
    std::vector<Product> products;
    std::vector<int> outputs;  // Positions among the body's outputs.
  };

  Shape rows;
  bool has_planes = false;
  std::vector<Branch> branches;
  std::vector<Section> sections;
};

ProjectionBody analyze_projection(const Graph& body);

// `output`, or the value under it if it is ToPlanes.
Value* row_major_value(Value* output);

// `roots` and all that they depend on through elementwise ops alone, each after its operands.
Values elementwise_cone(const Values& roots);

// Whether a value has one channel, and so is at most one number for each row.
inline bool is_per_row(const Value* value) {
  return value->rank() > 0 && value->shape().back() == 1;
}

}  // namespace fuseline
