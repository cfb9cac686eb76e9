#include "backends/cuda/matmul/cublas.h"

#include <cublasLt.h>

#include <algorithm>
#include <array>

#include "backends/cuda/driver/toolkit.h"
#include "backends/cuda/execution/command.h"

namespace fuseline::cuda {
namespace {

struct CublasLt {
  const SharedLibrary& library = cublas_library();
  FUSELINE_IMPORT(cublasLtCreate);
  FUSELINE_IMPORT(cublasLtGetStatusString);
  FUSELINE_IMPORT(cublasLtGetVersion);
  FUSELINE_IMPORT(cublasLtMatmul);
  FUSELINE_IMPORT(cublasLtMatmulAlgoConfigGetAttribute);
  FUSELINE_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  FUSELINE_IMPORT(cublasLtMatmulDescInit_internal);
  FUSELINE_IMPORT(cublasLtMatmulDescSetAttribute);
  FUSELINE_IMPORT(cublasLtMatmulPreferenceInit_internal);
  FUSELINE_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  FUSELINE_IMPORT(cublasLtMatrixLayoutInit_internal);
  FUSELINE_IMPORT(cublasLtMatrixLayoutSetAttribute);
};

const CublasLt& cublas() {
  static const CublasLt api;
  return api;
}

void check_cublas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  if (status == CUBLAS_STATUS_ALLOC_FAILED) exhausted("cuBLASLt ran out of memory");
  internal_error("cuBLASLt: ", cublas().cublasLtGetStatusString(status));
}

// Threads may share it, and it lasts as long as the context.
cublasLtHandle_t cublas_handle() {
  return per_gpu(gpu().device, [] {
    cublasLtHandle_t created = nullptr;
    check_cublas(cublas().cublasLtCreate(&created));
    return created;
  });
}

cudaDataType cublas_type(ElementType type) {
  if (type == ElementType::kFloat16) return CUDA_R_16F;
  if (type == ElementType::kBFloat16) return CUDA_R_16BF;
  return type == ElementType::kFloat32 ? CUDA_R_32F : CUDA_R_64F;
}

template <class T>
void set_attribute(cublasLtMatrixLayoutOpaque_t& layout, cublasLtMatrixLayoutAttribute_t name,
                   T value) {
  check_cublas(cublas().cublasLtMatrixLayoutSetAttribute(&layout, name, &value, sizeof(T)));
}

template <class T>
void set_attribute(cublasLtMatmulDescOpaque_t& operation, cublasLtMatmulDescAttributes_t name,
                   T value) {
  check_cublas(cublas().cublasLtMatmulDescSetAttribute(&operation, name, &value, sizeof(T)));
}

template <class T>
void set_attribute(cublasLtMatmulPreferenceOpaque_t& preference,
                   cublasLtMatmulPreferenceAttributes_t name, T value) {
  check_cublas(cublas().cublasLtMatmulPreferenceSetAttribute(&preference, name, &value, sizeof(T)));
}

// cuBLAS is column-major, so it sees each matrix transposed, and is asked for rhs' x lhs'.
cublasLtMatrixLayoutOpaque_t cublas_layout(const Matrices& matrices, ElementType type,
                                           std::int64_t batch, std::int64_t rows,
                                           std::int64_t columns) {
  if (matrices.transposed) std::swap(rows, columns);
  cublasLtMatrixLayoutOpaque_t layout;
  check_cublas(cublas().cublasLtMatrixLayoutInit_internal(
      &layout, sizeof(layout), cublas_type(type), columns, rows, matrices.leading_stride));
  set_attribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<std::int32_t>(batch));
  set_attribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrices.batch_stride);
  return layout;
}

cublasLtEpilogue_t cublas_epilogue(const Matmul& matmul) {
  if (matmul.bias) return matmul.relu ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_BIAS;
  return matmul.relu ? CUBLASLT_EPILOGUE_RELU : CUBLASLT_EPILOGUE_DEFAULT;
}

// A matmul as cuBLASLt's descriptors, which are plain values.
class CublasMatmul {
 public:
  explicit CublasMatmul(const Matmul& p)
      : matmul_(p),
        lhs_(cublas_layout(p.lhs, p.operand_type, p.batch, p.rows, p.depth)),
        rhs_(cublas_layout(p.rhs, p.operand_type, p.batch, p.depth, p.columns)),
        result_(cublas_layout(p.result, p.result_type, p.batch, p.rows, p.columns)) {
    const cublasComputeType_t single = p.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    check_cublas(cublas().cublasLtMatmulDescInit_internal(&operation_, sizeof(operation_),
                                                          is_double() ? CUBLAS_COMPUTE_64F : single,
                                                          is_double() ? CUDA_R_64F : CUDA_R_32F));
    set_attribute(operation_, CUBLASLT_MATMUL_DESC_TRANSA,
                  p.rhs.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set_attribute(operation_, CUBLASLT_MATMUL_DESC_TRANSB,
                  p.lhs.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set_attribute(operation_, CUBLASLT_MATMUL_DESC_EPILOGUE, cublas_epilogue(p));
    // The heuristic looks only at the bias's alignment.
    if (p.bias) set_bias(pointer_to(kValueAlignment));
  }

  cublasLtMatmulAlgo_t choose_algorithm() {
    cublasLtMatmulPreferenceOpaque_t preference;
    check_cublas(cublas().cublasLtMatmulPreferenceInit_internal(&preference, sizeof(preference)));
    set_attribute<std::uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                 matmul_.workspace_bytes);
    // The other schemes would add up a split sum in the result's type.
    set_attribute<std::uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                 CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    for (const auto matrix :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      set_attribute<std::uint32_t>(preference, matrix, kValueAlignment);
    }
    cublasLtMatmulHeuristicResult_t best = {};
    int found = 0;
    check_cublas(cublas().cublasLtMatmulAlgoGetHeuristic(cublas_handle(), &operation_, &rhs_, &lhs_,
                                                         &result_, &result_, &preference, 1, &best,
                                                         &found));
    if (found == 0) {
      unsupported("cuBLASLt has no kernel for ", matmul_.batch, " matmuls of ", matmul_.rows, "x",
                  matmul_.depth, " by ", matmul_.depth, "x", matmul_.columns);
    }
    return best.algo;
  }

  void enqueue(const cublasLtMatmulAlgo_t& algorithm, const Queue& queue) {
    const Addresses& at = queue.addresses;
    if (matmul_.bias) set_bias(at.pointer(*matmul_.bias));
    const auto single_factor = static_cast<float>(matmul_.factor);
    const void* alpha = is_double() ? static_cast<const void*>(&matmul_.factor) : &single_factor;
    const double beta = 0;  // Its first four bytes are a float's zero too.
    void* result = at.pointer(matmul_.result.data);
    check_cublas(cublas().cublasLtMatmul(
        cublas_handle(), &operation_, alpha, at.pointer(matmul_.rhs.data), &rhs_,
        at.pointer(matmul_.lhs.data), &lhs_, &beta, result, &result_, result, &result_, &algorithm,
        at.pointer(matmul_.workspace), matmul_.workspace_bytes, queue.stream));
  }

 private:
  [[nodiscard]] bool is_double() const { return matmul_.operand_type == ElementType::kFloat64; }
  void set_bias(const void* bias) {
    set_attribute(operation_, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }

  const Matmul& matmul_;
  cublasLtMatrixLayoutOpaque_t lhs_;
  cublasLtMatrixLayoutOpaque_t rhs_;
  cublasLtMatrixLayoutOpaque_t result_;
  cublasLtMatmulDescOpaque_t operation_ = {};
};

std::int32_t setting_of(const cublasLtMatmulAlgo_t& algorithm,
                        cublasLtMatmulAlgoConfigAttributes_t name) {
  std::int32_t value = 0;
  check_cublas(cublas().cublasLtMatmulAlgoConfigGetAttribute(&algorithm, name, &value,
                                                             sizeof(value), nullptr));
  return value;
}

CublasAlgorithm identity_of(const cublasLtMatmulAlgo_t& algorithm) {
  return {.library_version = cublas().cublasLtGetVersion(),
          .compute_capability = gpu().target.compute_capability,
          .id = setting_of(algorithm, CUBLASLT_ALGO_CONFIG_ID),
          .splits_sum = setting_of(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM) > 1};
}

}  // namespace

// In 204,000 trials of random matmuls on an H100 with version 13.1.0, these never lost a NaN. No
// other card or version was tried, and another release may put other kernels behind the numbers.
bool relu_passes_nan(const CublasAlgorithm& algorithm) {
  constexpr std::array kAlways = {11, 12, 13, 14, 16, 22, 41, 42, 43, 55, 56, 63, 66};
  constexpr std::array kWithASplitSum = {20, 21, 23, 24};
  if (algorithm.library_version != 13'01'00 || algorithm.compute_capability != 90) return false;
  return std::ranges::count(kAlways, algorithm.id) > 0 ||
         (algorithm.splits_sum && std::ranges::count(kWithASplitSum, algorithm.id) > 0);
}

// The first search for an algorithm takes hundreds of times as long as the rest.
void load_cublas(ElementType type) {
  constexpr std::int64_t kSide = 256;
  const Matrices square = {.leading_stride = kSide};
  const Matmul sample = {type, type, 1, kSide, kSide, kSide, square, square, square};
  CublasMatmul(sample).choose_algorithm();
}

// The descriptors hold the bias's address, so each call makes its own.
Command prepare(const Matmul& matmul, const Preparation& preparation) {
  const cublasLtMatmulAlgo_t best = CublasMatmul(matmul).choose_algorithm();
  if (!matmul.relu || relu_passes_nan(identity_of(best))) {
    return [&matmul, best](const Queue& queue) { CublasMatmul(matmul).enqueue(best, queue); };
  }
  Matmul sums = matmul;
  sums.relu = false;
  return [sums, algorithm = CublasMatmul(sums).choose_algorithm(),
          rectify =
              prepare(matmul.rectifier.value(), {preparation.modules, true})](const Queue& queue) {
    CublasMatmul(sums).enqueue(algorithm, queue);
    rectify(queue);
  };
}

}  // namespace fuseline::cuda
