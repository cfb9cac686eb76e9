#pragma once

#include <cstdlib>
#include <iostream>

#include "graph/error.h"

namespace fuseline {

// Any input may be refused, but none may make Fuseline blame itself or run out of memory unawares.
template <class Body>
void succeed_or_refuse(Body body) {
  try {
    body();
  } catch (const Error& error) {
    if (error.code() != absl::StatusCode::kInternal) return;
    std::cerr << "internal error: " << error.what() << "\n";
    std::abort();
  }
}

}  // namespace fuseline
