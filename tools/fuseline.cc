#include "tools/cli/command_line.h"

int main(int argc, char** argv) { return fuseline::cli::fuseline_main(argc, argv); }
