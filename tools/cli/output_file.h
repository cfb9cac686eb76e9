// The files that --output and --trace name. They are checked before any work is done.
#pragma once

#include <string>

#include "fuseline/model.h"
#include "tools/cli/flags.h"

namespace fuseline::cli {

// Throws if `output` cannot be written, or is a file that the command reads. It may be empty.
void require_safe_output(const std::string& output, const Flags& flags, const Model& model);

// The same for --output, and also unless its name suits the model's outputs: a .npz, or a .npy for
// just one.
void require_array_output(const Flags& flags, const Model& model);
// The same for --trace, which is a .json.
void require_trace_output(const Flags& flags, const Model& model);
// Does nothing without --output.
void write_outputs(const Flags& flags, const Tensors& outputs);

// For graph-dump: --format, or else what the name of --output stands for. Throws if that name
// promises another format.
std::string dump_format(const Flags& flags);

}  // namespace fuseline::cli
