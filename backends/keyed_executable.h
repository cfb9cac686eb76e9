#pragma once

#include <memory>

#include "absl/functional/function_ref.h"
#include "backends/executable.h"
#include "backends/random_keys.h"

namespace fuseline {

using MakeExecutable = absl::FunctionRef<std::unique_ptr<Executable>(std::shared_ptr<const Graph>)>;

// What `make` gives for `graph`. If that has random ops, `make` gets a copy whose last input is the
// key, and each call is given the next of `keys`. So no back end knows of randomness. `upload` is
// null for an executable that runs on the host.
std::unique_ptr<Executable> with_random_keys(std::shared_ptr<const Graph> graph,
                                             MakeExecutable make, std::shared_ptr<RandomKeys> keys,
                                             KeyUpload upload = {});

}  // namespace fuseline
