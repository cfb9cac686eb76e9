// Compiled kernels on disk. A cache that is corrupt, read-only, full, or being filled by another
// process costs time only. Needs no GPU.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backends/cuda/plan/plan.h"
#include "backends/target.h"

namespace fuseline::cuda {

// $FUSELINE_CACHE_DIR, or else the folder "fuseline" in $XDG_CACHE_HOME or in ~/.cache. Empty, for
// no cache, if none of the three variables is set.
std::filesystem::path kernel_cache_folder();

// The cubin of each kernel. Those that `folder` lacks are compiled, in parallel, and stored there.
// The entries used least recently then make way, so that the cache takes at most `most_bytes`.
std::vector<std::string> cached_cubins(std::span<const std::shared_ptr<const Kernel>> kernels,
                                       const Target& target, const std::filesystem::path& folder,
                                       std::uintmax_t most_bytes = 256 << 20);

}  // namespace fuseline::cuda
