// Mono 16-bit PCM in .wav files.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace denoise {

struct Audio {
  std::uint32_t sample_rate = 0;
  std::vector<float> samples;  // From -1 to 1.
};

// The "fmt " chunk.
struct WavFormat {
  std::uint16_t encoding = 1;  // PCM.
  std::uint16_t channels = 1;
  std::uint32_t sample_rate = 0;
  std::uint32_t bytes_per_second = 0;
  std::uint16_t bytes_per_frame = 2;
  std::uint16_t bits_per_sample = 16;
};

constexpr float kFullScale = 32768;

// The contents of the chunk called `id`, or nothing.
inline std::string_view find_chunk(std::string_view file, std::string_view id) {
  if (file.size() < 12 || !file.starts_with("RIFF") || file.substr(8, 4) != "WAVE") return {};
  for (std::size_t at = 12; at + 8 <= file.size();) {
    std::uint32_t size = 0;
    std::memcpy(&size, &file[at + 4], sizeof size);
    if (file.substr(at, 4) == id) return file.substr(at + 8, size);
    at += std::size_t{8} + size + size % 2;
  }
  return {};
}

inline absl::StatusOr<Audio> read_wav(const std::string& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return absl::NotFoundError(path + ": cannot open the file");
  const std::string bytes = (std::ostringstream() << file.rdbuf()).str();
  WavFormat format = {.encoding = 0};
  if (const std::string_view chunk = find_chunk(bytes, "fmt "); chunk.size() >= sizeof format) {
    std::memcpy(&format, chunk.data(), sizeof format);
  }
  if (format.encoding != 1 || format.channels != 1 || format.bits_per_sample != 16) {
    return absl::InvalidArgumentError(path + ": expected a .wav file of mono 16-bit PCM");
  }
  const std::string_view data = find_chunk(bytes, "data");
  Audio audio = {format.sample_rate, std::vector<float>(data.size() / 2)};
  for (std::size_t i = 0; i < audio.samples.size(); ++i) {
    std::int16_t sample = 0;
    std::memcpy(&sample, &data[2 * i], sizeof sample);
    audio.samples[i] = static_cast<float>(sample) / kFullScale;
  }
  return audio;
}

inline absl::Status write_wav(const std::string& path, const Audio& audio) {
  std::ofstream file(path, std::ios::binary);
  const auto put = [&](const auto& value) {
    file.write(reinterpret_cast<const char*>(&value), sizeof value);
  };
  const auto bytes = static_cast<std::uint32_t>(2 * audio.samples.size());
  file << "RIFF";
  put(bytes + 36);
  file << "WAVEfmt ";
  put(std::uint32_t{sizeof(WavFormat)});
  put(WavFormat{.sample_rate = audio.sample_rate, .bytes_per_second = 2 * audio.sample_rate});
  file << "data";
  put(bytes);
  for (const float sample : audio.samples) {
    put(static_cast<std::int16_t>(
        std::clamp(std::round(sample * kFullScale), -kFullScale, kFullScale - 1)));
  }
  return file.flush() ? absl::OkStatus() : absl::UnavailableError(path + ": cannot write the file");
}

}  // namespace denoise
