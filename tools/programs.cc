// Both programs in one file, for the Python package. Its name in argv[0] chooses between them.
#include <string_view>

#include "tools/cli/command_line.h"

int main(int argc, char** argv) {
  const bool dumps = argc > 0 && std::string_view(argv[0]) == "graph-dump";
  return dumps ? fuseline::cli::graph_dump_main(argc, argv)
               : fuseline::cli::fuseline_main(argc, argv);
}
