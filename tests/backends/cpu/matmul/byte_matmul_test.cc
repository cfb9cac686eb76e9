#include <map>
#include <random>

#include "graph/host_tensor.h"
#include "ops/contract.h"
#include "tests/backends/cpu/support.h"

namespace fuseline::cpu {
namespace {

// Each contraction with an input on the right, and with constants of eight and seven bits.
void expect_byte_contracts_conform(const std::vector<Contract>& ops,
                                   const std::map<char, std::int64_t>& sizes) {
  std::mt19937_64 random(ops.size());
  const auto draw = [&](const std::string& letters) {
    Extents extents;
    for (const char letter : letters) extents.push_back(sizes.at(letter));
    const Tensor bytes = host_tensor(ElementType::kInt8, extents);
    for (std::int8_t& x : bytes.values<std::int8_t>()) x = static_cast<std::int8_t>(random());
    return bytes;
  };
  TestGraph graph;
  InputSpec spec;
  const auto input = [&](const Tensor& bytes) {
    Value* value = graph.input(shape_of(bytes.shape()), bytes.type());
    spec.values[graph.graph().input_names().back()] = bytes;
    return value;
  };
  for (Contract op : ops) {
    op.result_type = ElementType::kInt32;
    Value* lhs = input(draw(op.lhs));
    graph.output({graph.emit(op, {lhs, input(draw(op.rhs))}),
                  graph.emit(op, {lhs, graph.constant(draw(op.rhs))})});
    const Tensor halved = draw(op.rhs);
    for (std::int8_t& x : halved.values<std::int8_t>()) x /= 2;
    graph.output({graph.emit(op, {lhs, graph.constant(halved)})});
  }
  expect_kernels_conform(graph.graph(), spec);
}

TEST(CpuByteContract, EveryLayout) {
  expect_byte_contracts_conform({{"ik", "kj", "ij"},
                                 {"ki", "jk", "ji"},
                                 {"ik", "jk", "ij"},
                                 {"ibk", "kbj", "ibj"},
                                 {"ikb", "jkb", "ijb"},
                                 {"ik", "k", "i"},
                                 {"k", "k", ""},
                                 {"i", "j", "ij"}},
                                {{'b', 3}, {'i', 17}, {'j', 21}, {'k', 9}});
}

TEST(CpuByteContract, SeveralBlocksAndThreads) {
  expect_byte_contracts_conform({{"ik", "kj", "ij"}}, {{'i', 391}, {'j', 50}, {'k', 130}});
  expect_byte_contracts_conform({{"ik", "jk", "ij"}}, {{'i', 8}, {'j', 150}, {'k', 2051}});
}

}  // namespace
}  // namespace fuseline::cpu
