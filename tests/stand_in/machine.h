// What the stand-in for the driver pretends to have, and what it has seen. It keeps device memory
// on the host and runs no kernel. A handle or an address used in another GPU's context ends the
// process.
#pragma once

#include <array>
#include <cstdint>

namespace fuseline::stand_in {

struct Card {
  int compute_capability = 86;
  bool has_virtual_memory = true;

  bool has_context = false;
  int launches = 0;
  std::int64_t allocated_bytes = 0;
};

struct Machine {
  int driver_version = 13000;
  std::array<Card, 2> cards;
};

}  // namespace fuseline::stand_in

extern "C" fuseline::stand_in::Machine* stand_in_machine();
