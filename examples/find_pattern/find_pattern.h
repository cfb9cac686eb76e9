// Finds a 3-byte pattern in 32 bytes of text.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "../record_report.h"
#include "fuseline/records.h"

namespace examples::find_pattern {

namespace records = fuseline::records;

using Text = std::array<std::uint8_t, 32>;
using Pattern = std::array<std::uint8_t, 3>;
using Record = std::tuple<Text, Pattern>;

// (true, the first position), or (false, 0). Going backward leaves the first match last.
constexpr auto kFind = [](const auto& text, const auto& pattern) {
  records::Like<bool, decltype(text)> found = false;
  records::Like<std::uint8_t, decltype(text)> position = 0;
  for (int i = 29; i >= 0; --i) {
    const auto here =
        text[i] == pattern[0] && text[i + 1] == pattern[1] && text[i + 2] == pattern[2];
    position = records::select(here, i, position);
    found = found || here;
  }
  return std::pair(found, position);
};

inline auto compile() {
  return records::compile(kFind, records::Argument<Text>("text"),
                          records::Argument<Pattern>("pattern"));
}

// The same, as one would write it for a CPU.
constexpr auto kFindPlainly = [](const Text& text,
                                 const Pattern& pattern) -> std::pair<bool, std::uint8_t> {
  for (std::uint8_t i = 0; i < 30; ++i) {
    if (text[i] == pattern[0] && text[i + 1] == pattern[1] && text[i + 2] == pattern[2]) {
      return {true, i};
    }
  }
  return {false, 0};
};

inline std::vector<Record> make_records(std::size_t count) {
  constexpr std::array kWords = {"cat ",     "dog ", "the ",      "cart ",
                                 "scatter ", "a ",   "category ", "doge "};
  Xorshift64 random;
  std::vector<Record> made(count);
  std::string words;
  for (auto& [text, pattern] : made) {
    words.clear();
    while (words.size() < text.size()) words += kWords[random.next() % kWords.size()];
    std::copy_n(words.begin(), text.size(), text.begin());
    pattern = random.next() % 2 == 0 ? Pattern{'c', 'a', 't'} : Pattern{'d', 'o', 'g'};
  }
  return made;
}

}  // namespace examples::find_pattern
