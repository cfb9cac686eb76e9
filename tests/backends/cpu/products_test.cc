#include <map>

#include "ops/contract.h"
#include "tests/backends/cpu/support.h"

namespace fuseline::cpu {
namespace {

using enum ElementType;

TEST(CpuContract, EveryLayout) {
  const std::map<char, std::int64_t> sizes = {{'b', 3}, {'c', 2}, {'i', 17}, {'j', 21},
                                              {'k', 9}, {'l', 4}, {'o', 1}};
  const auto extents_of = [&](const std::string& letters) {
    Extents extents;
    for (const char letter : letters) extents.push_back(sizes.at(letter));
    return extents;
  };
  const std::vector<Contract> ops = {
      {"ik", "kj", "ij"},     {"ki", "jk", "ji"},        {"ik", "jk", "ij"},
      {"bik", "bjk", "bij"},  {"ikb", "jkb", "ijb"},     {"ibk", "kbj", "ibj"},
      {"cikl", "lkj", "cij"}, {"ikc", "kj", "cji"},      {"k", "k", ""},
      {"i", "j", "ij"},       {"bk", "bk", "b"},         {"iko", "kj", "joi"},
      {"kb", "bkj", "jb"},    {"ik", "k", "i", {}, 0.5}, {"k", "kj", "j", kFloat16, 1, 3}};
  TestGraph graph;
  for (const Contract& op : ops) {
    Value* lhs = graph.input(shape_of(extents_of(op.lhs)));
    graph.output({graph.emit(op, {lhs, graph.input(shape_of(extents_of(op.rhs)))}),
                  graph.emit(op, {lhs, graph.weight(extents_of(op.rhs))})});
  }
  graph.output(
      {graph.project(graph.input({5, 40}, kBFloat16), graph.weight({40, 7}, 1, kBFloat16))});
  expect_kernels_conform(graph.graph());
}

TEST(CpuContract, LargeEnoughForThreads) {
  TestGraph graph;
  graph.output({graph.project(graph.input({13, 1100}), graph.weight({1100, 203})),
                graph.project(graph.input({150, 130}), graph.weight({130, 140})),
                graph.emit(Contract{"bik", "bjk", "bij"},
                           {graph.input({12, 60, 70}), graph.input({12, 50, 70})})});
  expect_kernels_conform(graph.graph());
}

}  // namespace
}  // namespace fuseline::cpu
