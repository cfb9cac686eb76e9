#pragma once

namespace fuseline::cuda {

// Opens cuBLASLt now, rather than at the first MatrixProduct. Throws if it is missing.
void load_cublas();

}  // namespace fuseline::cuda
