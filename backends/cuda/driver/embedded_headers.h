#pragma once

#include <span>

namespace fuseline::cuda {

struct EmbeddedHeader {
  const char* path;  // From the root of the project, as a kernel includes it.
  const char* text;
};

// Every .cuh file under backends/cuda and the headers of ops that they include, as built.
std::span<const EmbeddedHeader> embedded_headers();

}  // namespace fuseline::cuda
