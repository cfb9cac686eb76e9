// Streams audio through GTCRN (github.com/Xiaobin-Rong/gtcrn), a frame of its spectrum at a time.
#pragma once

#include <array>
#include <cmath>
#include <complex>
#include <cstdint>
#include <numbers>
#include <span>
#include <string>
#include <vector>

#include "fuseline/session.h"

namespace denoise {

constexpr std::uint32_t kSampleRate = 16000;
constexpr int kFrame = 512;
constexpr int kHop = 256;
constexpr int kBins = kFrame / 2 + 1;

using Frame = std::array<std::complex<float>, kFrame>;

// The discrete Fourier transform of `input`, read at every `stride`th element.
inline void fourier(const std::complex<float>* input, std::span<std::complex<float>> output,
                    std::size_t stride = 1) {
  const std::size_t half = output.size() / 2;
  if (half == 0) {
    output[0] = *input;
    return;
  }
  fourier(input, output.first(half), 2 * stride);
  fourier(input + stride, output.last(half), 2 * stride);
  for (std::size_t k = 0; k < half; ++k) {
    const float angle =
        -std::numbers::pi_v<float> * static_cast<float>(k) / static_cast<float>(half);
    const std::complex<float> odd = output[k + half] * std::polar(1.0F, angle);
    output[k + half] = output[k] - odd;
    output[k] += odd;
  }
}

// The square root of a periodic Hann window. Applied twice, overlapping frames sum to one.
inline float window(int i) {
  return std::sin(std::numbers::pi_v<float> * static_cast<float>(i) / kFrame);
}

// The model with its state. Each buffer is both an input and an output, and is updated in place.
class Denoiser {
 public:
  explicit Denoiser(const fuseline::Session& session) : session_(session) {
    bind("mix", "enh", reinterpret_cast<float*>(spectrum_.data()), {1, kBins, 1, 2});
    add_cache("conv_cache", {2, 1, 16, 16, 33});
    add_cache("tra_cache", {2, 3, 1, 1, 16});
    add_cache("inter_cache", {2, 1, 33, 16});
  }
  Denoiser(const Denoiser&) = delete;
  Denoiser& operator=(const Denoiser&) = delete;

  // Takes the next frame, which overlaps the last by half, and adds its clean form to `clean`.
  absl::Status add_frame(std::span<const float> noisy, std::span<float> clean) {
    Frame frame;
    for (int i = 0; i < kFrame; ++i) frame[i] = noisy[i] * window(i);
    fourier(frame.data(), spectrum_);
    if (absl::Status status = session_.run(inputs_, outputs_); !status.ok()) return status;

    // A second transform gives the signal reversed.
    for (int i = kBins; i < kFrame; ++i) spectrum_[i] = std::conj(spectrum_[kFrame - i]);
    fourier(spectrum_.data(), frame);
    for (int i = 0; i < kFrame; ++i) {
      clean[i] += frame[(kFrame - i) % kFrame].real() * window(i) / kFrame;
    }
    return absl::OkStatus();
  }

 private:
  void bind(const std::string& input, const std::string& output, float* data,
            const std::vector<std::int64_t>& shape) {
    inputs_[input] = outputs_[output] = fuseline::Tensor::borrow(data, shape);
  }

  void add_cache(const std::string& name, const std::vector<std::int64_t>& shape) {
    std::int64_t size = 1;
    for (const std::int64_t extent : shape) size *= extent;
    bind(name, name + "_out", caches_.emplace_back(size).data(), shape);
  }

  const fuseline::Session& session_;
  Frame spectrum_;
  std::vector<std::vector<float>> caches_;
  fuseline::Tensors inputs_;
  fuseline::Tensors outputs_;
};

// A whole recording, less what follows its last whole hop. Both ends are padded by reflection.
inline absl::StatusOr<std::vector<float>> denoise_recording(const fuseline::Session& session,
                                                            const std::vector<float>& samples) {
  if (samples.size() <= kHop) return absl::InvalidArgumentError("the recording is too short");
  std::vector<float> noisy(samples.rend() - kHop - 1, samples.rend() - 1);
  noisy.insert(noisy.end(), samples.begin(), samples.end());
  noisy.insert(noisy.end(), samples.rbegin() + 1, samples.rbegin() + kHop + 1);

  Denoiser denoiser(session);
  std::vector<float> clean(noisy.size());
  for (std::size_t at = 0; at + kFrame <= noisy.size(); at += kHop) {
    absl::Status status =
        denoiser.add_frame(std::span(noisy).subspan(at), std::span(clean).subspan(at));
    if (!status.ok()) return status;
  }
  clean.erase(clean.begin(), clean.begin() + kHop);
  clean.resize(samples.size() / kHop * kHop);
  return clean;
}

}  // namespace denoise
