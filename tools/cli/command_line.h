// The two programs. Each exits with 0 on success, 1 on failure and 2 for a wrong command line.
#pragma once

namespace fuseline::cli {

int fuseline_main(int argc, char** argv);
int graph_dump_main(int argc, char** argv);

}  // namespace fuseline::cli
