// How the streaming attention kernel stores what a warp has summed.
#pragma once

#include "backends/cuda/kernels/attention/softmax.cuh"

namespace fuseline::cuda {

// Two neighbouring elements, of which the second may lie past the end of a row that is not aligned.
struct alignas(kRowsAreAligned ? 2 * kElementBytes : kElementBytes) ElementPair {
  Element first;
  Element second;
};

FUSELINE_INLINE void store_results(RunningSoftmax& softmax, const Problem& problem,
                                   const Buffers& buffers, const Tile& tile) {
  const int columns = tile.column_count() - (kValueWidth % 8 == 0 ? 0 : 2 * lane_in_quad());
  const auto for_each_pair = [&](Operand operand, auto visit) {
    Element* row = row_of(operand, problem, buffers, tile.batch, tile.first_query + thread_row()) +
                   tile.first_column + 2 * lane_in_quad();
#pragma unroll
    for (int query = 0; query < kThreadQueries; ++query) {
#pragma unroll
      for (int n = 0; n < kValueFragments; ++n) {
        if (thread_row() + 8 * query < tile.query_count && 8 * n < columns) {
          visit(query, n, *reinterpret_cast<ElementPair*>(row + 8 * n),
                kRowsAreAligned || 8 * n + 1 < columns);
        }
      }
      row += 8 * problem.strides[operand].query;
    }
  };

  ElementPair gates[kThreadQueries][kValueFragments] = {};
  if constexpr (kHasGate) {
    for_each_pair(kGate, [&](int query, int n, const ElementPair& gate, bool is_whole) {
      gates[query][n] = is_whole ? gate : ElementPair{gate.first};
    });
  }
  float factors[kThreadQueries];
#pragma unroll
  for (int query = 0; query < kThreadQueries; ++query) {
    factors[query] = normalizer(softmax.weight_sums[query], problem);
  }
  for_each_pair(kResult, [&](int query, int n, ElementPair& result, bool is_whole) {
    const auto finish = [&](int column, Element gate) {
      const float mean = softmax.weighted_values.at(query, 2 * n + column) * factors[query];
      return narrow<Element>(kHasGate ? mean * widen(gate) : mean);
    };
    const ElementPair pair = {finish(0, gates[query][n].first), finish(1, gates[query][n].second)};
    if (is_whole) {
      result = pair;
    } else {
      result.first = pair.first;
    }
  });
}

FUSELINE_INLINE void store_partials(RunningSoftmax& softmax, const Problem& problem,
                                    const Buffers& buffers, const Tile& tile) {
#pragma unroll
  for (int query = 0; query < kThreadQueries; ++query) {
    if (thread_row() + 8 * query >= tile.query_count) return;
    const int64_t row =
        tile.flat_batch * problem.queries + tile.first_query + thread_row() + 8 * query;
    float* partial = buffers.partials + (row * problem.splits + tile.split) * kPartialWidth;
#pragma unroll
    for (int i = 0; i < 2 * kValueFragments; ++i) {
      const int column = i / 2 * 8 + 2 * lane_in_quad() + i % 2;
      if (column < tile.column_count()) {
        partial[tile.first_column + column] = softmax.weighted_values.at(query, i);
      }
    }
    if (tile.first_column == 0 && lane_in_quad() == 0) {
      partial[kReferenceColumn] = softmax.references[query];
      partial[kWeightSumColumn] = softmax.weight_sums[query];
    }
  }
}

}  // namespace fuseline::cuda
