// Removes the noise from a recording of speech: denoise GTCRN_STREAM.onnx NOISY.wav CLEAN.wav
#include <iostream>
#include <string>

#include "denoiser.h"
#include "wav.h"

namespace {

absl::Status denoise_file(const std::string& model_path, const std::string& from,
                          const std::string& to) {
  const auto noisy = denoise::read_wav(from);
  if (!noisy.ok()) return noisy.status();
  if (noisy->sample_rate != denoise::kSampleRate) {
    return absl::InvalidArgumentError(from + ": the model needs 16000 samples a second");
  }
  const auto model = fuseline::Model::load(model_path);
  if (!model.ok()) return model.status();
  const auto session = fuseline::Session::create(*model);
  if (!session.ok()) return session.status();
  const auto clean = denoise::denoise_recording(*session, noisy->samples);
  if (!clean.ok()) return clean.status();
  return denoise::write_wav(to, {noisy->sample_rate, *clean});
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: denoise GTCRN_STREAM.onnx NOISY.wav CLEAN.wav\n";
    return 2;
  }
  const absl::Status status = denoise_file(argv[1], argv[2], argv[3]);
  if (!status.ok()) std::cerr << "denoise: " << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
