#include "tools/cli/command_line.h"

int main(int argc, char** argv) { return fuseline::cli::graph_dump_main(argc, argv); }
