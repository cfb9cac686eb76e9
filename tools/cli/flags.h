// What the command line says, and what the commands make of it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backends/target.h"
#include "fuseline/options.h"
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
  std::optional<std::uint64_t> seed;

  bool json = false;
  bool profile = false;
  std::string trace;
  bool host_data = false;
  double seconds = 1;
  std::string stage = "fused";
  std::string format;
};

// Where --device leads. For `auto`, says on stderr which device it took and why.
Target choose_target(const Flags& flags);

SessionOptions session_options(const Flags& flags, const Target& target);

// What each --input says: the name of an input, and its file.
std::vector<std::pair<std::string, std::string>> input_files(const Flags& flags,
                                                             const GraphSource& source);

// What the command line says of a model's inputs.
struct GivenInputs {
  GraphSource source;  // The optional inputs that have a file are among its plain ones.
  InputSpec spec;
};

// Parses --shape, and reads --input and --inputs. A notice on stderr tells of each array that is
// converted to the model's type, and of each in --inputs that the model does not take.
GivenInputs given_inputs(const Flags& flags, const Model& model);

// "cpu (2 threads)", "cuda (NVIDIA H100)"
std::string describe_target(const Target& target);

}  // namespace fuseline::cli
