// One step of a key-value store with 16 slots.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <tuple>
#include <vector>

#include "../record_report.h"
#include "fuseline/records.h"

namespace examples::kv_store {

namespace records = fuseline::records;

constexpr int kSlots = 16;
constexpr std::uint8_t kEmpty = 0;
constexpr std::uint8_t kLargestKey = 15;

constexpr std::uint8_t kGet = 0;
constexpr std::uint8_t kPut = 1;
constexpr std::uint8_t kDelete = 2;

using Keys = std::array<std::uint8_t, kSlots>;
using Values = std::array<std::uint16_t, kSlots>;
// The store, then the op, its key and its value.
using Record = std::tuple<Keys, Values, std::uint8_t, std::uint8_t, std::uint16_t>;
// The store, then whether the key was in it, and with what value.
using Result = std::tuple<Keys, Values, bool, std::uint16_t>;

// Only the first slot with the key is touched. A new key takes the first empty slot, if any.
constexpr auto kStep = [](auto keys, auto values, auto op, auto key, auto value) {
  using records::select;
  using Flag = records::Like<bool, decltype(key)>;
  Flag found = false;
  for (const auto& held : keys) found = found || held == key;

  const auto wanted = select(found, key, kEmpty);
  const Flag writes = op == kPut || (op == kDelete && found);
  const auto new_key = select(op == kPut, key, kEmpty);
  const auto new_value = select(op == kPut, value, std::uint16_t{0});
  decltype(value) previous = 0;
  Flag searching = true;
  for (int slot = 0; slot < kSlots; ++slot) {
    const Flag here = searching && keys[slot] == wanted;
    searching = searching != here;
    previous = select(here, values[slot], previous);
    keys[slot] = select(here && writes, new_key, keys[slot]);
    values[slot] = select(here && writes, new_value, values[slot]);
  }
  return std::tuple(keys, values, found, select(found, previous, std::uint16_t{0}));
};

inline auto compile() {
  using records::Argument;
  return records::compile(kStep, Argument<Keys>("keys", kEmpty, kLargestKey),
                          Argument<Values>("values"), Argument<std::uint8_t>("op", kGet, kDelete),
                          Argument<std::uint8_t>("key", 1, kLargestKey),
                          Argument<std::uint16_t>("value"));
}

// The same, as one would write it for a CPU.
constexpr auto kStepPlainly = [](Keys keys, Values values, std::uint8_t op, std::uint8_t key,
                                 std::uint16_t value) -> Result {
  auto slot = std::ranges::find(keys, key) - keys.begin();
  const bool found = slot < kSlots;
  const std::uint16_t previous = found ? values[slot] : 0;
  if (op == kDelete && found) {
    keys[slot] = kEmpty;
    values[slot] = 0;
  } else if (op == kPut) {
    if (!found) slot = std::ranges::find(keys, kEmpty) - keys.begin();
    if (slot < kSlots) {
      keys[slot] = key;
      values[slot] = value;
    }
  }
  return {keys, values, found, previous};
};

// Random stores, some full and most with repeated keys, each with a random op.
inline std::vector<Record> make_records(std::size_t count) {
  Xorshift64 random;
  std::vector<Record> made(count);
  for (auto& [keys, values, op, key, value] : made) {
    for (int slot = 0; slot < kSlots; ++slot) {
      const std::uint64_t bits = random.next();
      keys[slot] = bits % (kLargestKey + 1);
      values[slot] = keys[slot] == kEmpty ? 0 : bits >> 48;
    }
    op = random.next() % 3;
    key = 1 + random.next() % kLargestKey;
    value = random.next() >> 48;
  }
  return made;
}

}  // namespace examples::kv_store
