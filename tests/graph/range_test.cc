#include "ops/range.h"

#include <gmock/gmock.h>

#include "graph/host_tensor.h"
#include "ops/source.h"

namespace fuseline {
namespace {

using testing::ElementsAre;

class Ranges : public testing::Test {
 protected:
  // [n, 4, 4], whose channels have spreads of 5, 1, 2 and 13.
  Value* projection() {
    const std::vector<double> weights = {3, 1, 0, 5, 4, 0, 2, 12};
    return b.project(graph.add_input("x", {ElementType::kFloat32, {n, 4, 2}}),
                     b.constant(tensor_of_reals(ElementType::kFloat32, {2, 4}, weights)));
  }
  std::vector<double> guess(Value* value) {
    return reals_of(*constant_of(typical_magnitudes(b, value)));
  }

  const Dim n = Dim::symbol("n");
  Graph graph;
  Builder b{graph};
};

TEST_F(Ranges, FollowAProjectionThroughPointwiseOps) {
  Value* biased = b.add(projection(), b.scalar(ElementType::kFloat32, -1));
  EXPECT_THAT(guess(b.pointwise(PointwiseKind::kRelu, {biased})), ElementsAre(6, 2, 3, 14));
}

TEST_F(Ranges, StayWithChannelsThatAMoveKeeps) {
  EXPECT_THAT(guess(b.transpose(projection(), {1, 0, 2})), ElementsAre(5, 1, 2, 13));
  EXPECT_THAT(guess(b.reshape(projection(), {n * 4, 4})), ElementsAre(5, 1, 2, 13));
}

TEST_F(Ranges, AreTheLargestWhereAMoveMixesChannels) {
  EXPECT_THAT(guess(b.transpose(projection(), {0, 2, 1})), ElementsAre(13));
  EXPECT_THAT(guess(b.reshape(projection(), {n, 4, 2, 2})), ElementsAre(13));
}

TEST_F(Ranges, PassASoftmaxThatGates) {
  Value* gate = b.emit(Softmax{}, {projection()});
  EXPECT_THAT(guess(b.mul(projection(), gate)), ElementsAre(2.5, 0.5, 1, 6.5));
}

TEST_F(Ranges, AreOneWithoutARule) {
  EXPECT_THAT(guess(b.pointwise(PointwiseKind::kCos, {projection()})), ElementsAre(1));
}

}  // namespace
}  // namespace fuseline
