// Stacks of the sizes that the kernels are tuned for, which the reference back end is too slow for.
#include <cstring>
#include <thread>

#include "backends/device.h"
#include "graph/host_tensor.h"
#include "runtime/engine.h"
#include "tests/support/conformance.h"
#include "tests/support/recurrent_models.h"
#include "tools/conformance/compare.h"

namespace fuseline {
namespace {

// Six steps use each buffer of the kernels more than once.
std::int64_t step_count(std::int64_t full = 512) { return as_time_allows(full, 6); }

StackModel full_stack(const std::string& op, const std::string& direction = "forward") {
  return {.op = op,
          .layers = 6,
          .inputs = 128,
          .hidden = 256,
          .direction = direction,
          .has_long_memory = true,
          .head = 10};
}

StackModel wide_stack() { return {.inputs = 512, .hidden = 1024, .has_long_memory = true}; }

// initcheck does not see cuBLAS's stores, so it needs a workspace that has been filled.
Engine gpu_engine(const Model& model, Precision precision, std::vector<std::string> outputs = {}) {
  EngineOptions options = engine_options({.precision = precision, .outputs = std::move(outputs)},
                                         find_target(Device::kCuda));
  options.backend.checked_memory = is_for_sanitizer();
  return {source_of(model), std::move(options)};
}

Tensors copied_to(Device device, Tensors tensors) {
  for (auto& [name, tensor] : tensors) tensor = value_or_throw(tensor.copy_to(device));
  return tensors;
}

Tensors converted_to(ElementType type, Tensors tensors) {
  for (auto& [name, tensor] : tensors) {
    tensor = tensor_of_reals(type, tensor.shape(), reals_of(tensor));
  }
  return tensors;
}

// The float64 twin of a model is not fused and scales nothing, and Recurrent.DoublePrecision holds
// that path to the reference back end. Its many launches are too slow under a sanitizer, which gets
// the model itself on the CPU instead.
void expect_agrees_with_twin(StackModel spec, std::int64_t batch, std::int64_t steps) {
  const Model model = spec.build();
  if (!is_for_sanitizer()) spec.element = ElementType::kFloat64;
  const Target target = find_target(is_for_sanitizer() ? Device::kCpu : Device::kCuda);
  Engine twin(source_of(spec.build()), engine_options({.precision = Precision::kStrict}, target));
  const auto run_twin = [&](const Tensors& inputs) {
    return converted_to(ElementType::kFloat32, twin.run(converted_to(spec.element, inputs)));
  };

  const Tensors inputs = make_inputs(source_of(model), sequences(batch, steps));
  const Tensors expected = run_twin(inputs);
  for (const Precision precision : {Precision::kFast, Precision::kStrict}) {
    const Tensors actual = gpu_engine(model, precision).run(inputs);
    EXPECT_EQ(compare(actual, expected, {.fast = precision == Precision::kFast}).fault, "");
  }

  // The first quarter of one sequence is enough to move the final state past the tolerance.
  for (std::int64_t i = 0; i < steps / 4 * spec.inputs; ++i) set_real(inputs.at("x"), i, 1);
  const std::string state = spec.op == "LSTM" ? "cn" : "hn";
  EXPECT_NE(compare(run_twin(inputs), {{state, expected.at(state)}}, {.fast = true}).fault, "");
}

TEST(FullSizeRecurrentOnGpu, Lstm) {
  REQUIRE_GPU();
  expect_agrees_with_twin(full_stack("LSTM"), 10, step_count());
}

TEST(FullSizeRecurrentOnGpu, Gru) {
  REQUIRE_GPU();
  expect_agrees_with_twin(full_stack("GRU"), 10, step_count());
}

TEST(FullSizeRecurrentOnGpu, BidirectionalLstm) {
  REQUIRE_GPU();
  expect_agrees_with_twin(full_stack("LSTM", "bidirectional"), 10, step_count());
}

TEST(FullSizeRecurrentOnGpu, BidirectionalGru) {
  REQUIRE_GPU();
  expect_agrees_with_twin(full_stack("GRU", "bidirectional"), 10, step_count());
}

TEST(FullSizeRecurrentOnGpu, LargeBatch) {
  REQUIRE_GPU();
  expect_agrees_with_twin(full_stack("LSTM"), 64, step_count());
}

TEST(FullSizeRecurrentOnGpu, WideLayers) {
  REQUIRE_GPU();
  expect_agrees_with_twin(wide_stack(), 16, step_count(256));
}

TEST(FullSizeRecurrentOnGpu, WideLayersAtALargeBatch) {
  REQUIRE_GPU();
  StackModel spec = wide_stack();
  // racecheck takes minutes over the products of wide inputs, which are cuBLAS's.
  if (is_for_sanitizer()) {
    spec.layers = 1;
    spec.inputs = 32;
  }
  expect_agrees_with_twin(spec, 100, step_count(32));
}

TEST(FullSizeRecurrentOnGpu, FramesAgreeWithTheWholeSequence) {
  REQUIRE_GPU();
  const StackModel spec = full_stack("LSTM");
  const Model model = spec.build();
  for (const Precision precision : {Precision::kFast, Precision::kStrict}) {
    Engine engine = gpu_engine(model, precision);
    Tensors inputs =
        copied_to(Device::kCuda, make_inputs(source_of(model), sequences(1, step_count())));
    const Tensors whole = engine.run(inputs);

    const auto allocate = [](const Extents& shape) {
      return value_or_throw(Tensor::allocate(ElementType::kFloat32, shape, Device::kCuda));
    };
    const Tensor x = inputs["x"];
    const Tensors pieced = {{"y", allocate({1, spec.head})},
                            {"sequence", allocate({1, step_count(), spec.hidden})},
                            {"hn", inputs["h0"]},
                            {"cn", inputs["c0"]}};
    Tensors outputs = pieced;
    for (std::int64_t step = 0; step < step_count(); ++step) {
      const auto frame_of = [step](const Tensor& sequence) {
        const std::int64_t width = sequence.shape().back();
        return Tensor::borrow(static_cast<float*>(sequence.data()) + step * width, {1, 1, width},
                              Device::kCuda);
      };
      inputs["x"] = frame_of(x);
      outputs["sequence"] = frame_of(pieced.at("sequence"));
      engine.run(inputs, outputs);
    }
    const Tolerance tolerance = {.fast = precision == Precision::kFast};
    EXPECT_EQ(
        compare(copied_to(Device::kCpu, pieced), copied_to(Device::kCpu, whole), tolerance).fault,
        "");
  }
}

void expect_repeatable(const StackModel& spec, const InputSpec& sizes) {
  const Model model = spec.build();
  Engine engine = gpu_engine(model, Precision::kFast, {"y", "cn"});
  const Tensors inputs = copied_to(Device::kCuda, make_inputs(source_of(model), sizes));
  const auto run = [&] { return copied_to(Device::kCpu, engine.run(inputs)); };
  const Tensors first = run();
  ASSERT_FALSE(has_nan(first));
  const auto repeat = [&] {
    for (int i = 0; i < as_time_allows(1000, 3); ++i) {
      for (const auto& [name, tensor] : run()) {
        ASSERT_EQ(std::memcmp(tensor.data(), first.at(name).data(), tensor.size_bytes()), 0)
            << name << " at repeat " << i;
      }
    }
  };
  const std::jthread other(repeat);
  repeat();
}

// One call takes more than half of the GPU, so two at once also show that neither deadlocks.
TEST(FullSizeRecurrentOnGpu, TwoThreadsRepeatTheSameBits) {
  REQUIRE_GPU();
  expect_repeatable(full_stack("LSTM"), sequences(10, step_count()));
}

TEST(FullSizeRecurrentOnGpu, TwoThreadsRepeatTheSameBitsOfWideLayers) {
  REQUIRE_GPU();
  expect_repeatable(wide_stack(), sequences(16, step_count(16)));
}

}  // namespace
}  // namespace fuseline
