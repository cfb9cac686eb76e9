#pragma once

#include <memory>

#include "backends/random_keys.h"

namespace fuseline::cuda {

// For the GPU `index`, which is first needed by the first upload. Thread-safe.
KeyUpload make_key_upload(std::shared_ptr<RandomKeys> keys, int index);

}  // namespace fuseline::cuda
