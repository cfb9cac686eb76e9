// Each command prints its result on stdout and notices on stderr, and throws on an error.
#pragma once

#include "tools/cli/flags.h"

namespace fuseline::cli {

void run_command(const Flags& flags);
// Goes on after a case that does not pass, and returns whether all did.
bool check_command(const Flags& flags);
void bench_command(const Flags& flags);
void info_command();
// Returns whether the model is supported.
bool model_info_command(const Flags& flags);
void graph_dump_command(const Flags& flags);

}  // namespace fuseline::cli
