// What the command line says, and what the commands make of it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fuseline/options.h"
#include "passes/target.h"
#include "tools/conformance/inputs.h"

namespace fuseline::cli {

struct Flags {
  std::string model;
  std::vector<std::string> cases;
  std::string device = "auto";
  std::string precision = "fast";
  bool no_fusion = false;
  int threads = 0;
  std::int64_t memory_limit = 0;
  std::vector<std::string> shapes;  // NAME=1x512x512x128
  std::vector<std::string> inputs;  // NAME=FILE
  std::string input_archive;
  std::string output;

  bool json = false;
  bool profile = false;
  bool host_data = false;
  double seconds = 1;
  std::string stage = "fused";
  std::string format;
};

// Where --device leads. For `auto`, says on stderr which device it took and why.
Target choose_target(const Flags& flags);

SessionOptions session_options(const Flags& flags, const Target& target);

// Parses --shape, and reads --input and --inputs. A real array of another width than the model's
// is converted, with a notice on stderr, and so is an integer one.
InputSpec input_spec(const Flags& flags, const GraphSource& source);

// Throws unless --output is absent or its folder exists, so that no work is done in vain.
void require_output_folder(const Flags& flags);
// To --output, if given: a .npz, or a .npy if it is so named and there is one output.
void write_outputs(const Flags& flags, const Tensors& outputs);

// "cpu (2 threads)", "cuda (NVIDIA H100)"
std::string describe_target(const Target& target);

}  // namespace fuseline::cli
