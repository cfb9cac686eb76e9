#pragma once

#include "records/codec.h"

namespace fuseline::records::detail {

// Batch::verify. Throws on the first difference.
std::int64_t compare_with_function(const Compiled& function, const Session& session,
                                   std::int64_t count, std::uint64_t seed);

}  // namespace fuseline::records::detail
