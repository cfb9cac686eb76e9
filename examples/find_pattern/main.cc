// find_pattern [RECORDS [MODEL.onnx]]
#include "find_pattern.h"

int main(int argc, char** argv) {
  using examples::require;
  namespace example = examples::find_pattern;

  const auto function = require(example::compile());
  const auto records =
      example::make_records(examples::read_command_line(argc, argv, function.model()));

  std::size_t matches = 0;
  std::size_t positions = 0;
  for (const auto& [found, position] : require(require(function.batch()).run(records))) {
    matches += found ? 1 : 0;
    positions += position;
  }
  std::printf("%zu of %zu records match, and their positions sum to %zu\n", matches, records.size(),
              positions);
  examples::report(function, records, example::kFindPlainly);
}
