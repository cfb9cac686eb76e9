#include "examples/denoise/denoiser.h"
#include "examples/denoise/wav.h"
#include "tests/serialization/support.h"
#include "tests/support/conformance.h"

namespace fuseline {
namespace {

void expect_denoised_as_published(Device device) {
  const std::filesystem::path folder = cases_folder() / "trained" / "gtcrn";
  if (!std::filesystem::exists(folder)) GTEST_SKIP() << "there is no " << folder;
  const Model model = value_or_throw(Model::load(folder / "model.onnx"));
  const Session session = value_or_throw(Session::create(model, {.device = device, .threads = 1}));
  denoise::Audio noisy = value_or_throw(denoise::read_wav(folder / "noisy.wav"));
  denoise::Audio published = value_or_throw(denoise::read_wav(folder / "enhanced.wav"));
  // The model is causal, so a cut changes only the last hop before it.
  if (is_for_sanitizer()) {
    published.samples.resize(3 * denoise::kHop);
    noisy.samples.resize(4 * denoise::kHop);
  }
  std::vector<float> clean = value_or_throw(denoise::denoise_recording(session, noisy.samples));
  if (is_for_sanitizer()) clean.resize(published.samples.size());
  EXPECT_THAT(clean, testing::Pointwise(testing::FloatNear(1e-3), published.samples));
}

TEST(DenoiseExample, GivesThePublishedRecording) { expect_denoised_as_published(Device::kCpu); }

TEST(DenoiseExample, GivesThePublishedRecordingOnGpu) {
  REQUIRE_GPU();
  expect_denoised_as_published(Device::kCuda);
}

TEST(DenoiseExample, ReadsWhatItWrites) {
  const std::string path = fresh_folder() / "sound.wav";
  ASSERT_TRUE(denoise::write_wav(path, {8000, {0.5F, -2}}).ok());
  const denoise::Audio audio = value_or_throw(denoise::read_wav(path));
  EXPECT_EQ(audio.sample_rate, 8000);
  EXPECT_THAT(audio.samples, ElementsAre(0.5F, -1));
}

}  // namespace
}  // namespace fuseline
