// libcublasLt, as its header describes it: column-major, and strict about sizes and alignment.

#include "runtime/support/E4m3.h"
#include "test/device/Bf16.h"
#include "test/device/mock/MockGpu.h"

#include <cublasLt.h>

#include <cstring>
#include <map>

using namespace lfc::test;
using namespace lfc::test::mock;

namespace {

using Attributes = std::map<int, uint64_t>;

struct Layout {
  bool isBf16 = false;
  int64_t rows = 0, columns = 0, leading = 0;
  int32_t batch = 1;
  int64_t spacing = 0;
  bool isFp8 = false;

  int64_t bytes() const {
    return ((batch - 1) * spacing + (columns - 1) * leading + rows) * (isFp8 ? 1 : isBf16 ? 2 : 4);
  }
  int64_t indexOf(int64_t number, int64_t row, int64_t column, bool transposed = false) const {
    return number * spacing + (transposed ? row * leading + column : column * leading + row);
  }
  float read(const void *data, int64_t number, int64_t row, int64_t column,
             bool transposed = false) const {
    int64_t index = indexOf(number, row, column, transposed);
    return isFp8 ? lfc::e4m3Values[static_cast<const uint8_t *>(data)[index]]
                 : readElement(data, index, isBf16);
  }
};

/// An FP8 operand's scales. The operand is k by `outer`.
struct Scales {
  const float *data;
  uint64_t mode;
  int64_t k, outer;

  float at(int64_t inner, int64_t other) const {
    if (mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F)
      return data[inner / 128 * outer + other];
    if (mode == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F)
      return data[other / 128 * ((k + 511) / 512 * 4) + inner / 128];
    return data ? *data : 1;
  }
};

Attributes &attributesOf(void *handle) { return *static_cast<Attributes *>(handle); }
Layout &layoutOf(void *handle) { return *static_cast<Layout *>(handle); }

template <typename Handle, typename Object>
cublasStatus_t give(Handle *handle, Object object) {
  *handle = reinterpret_cast<Handle>(create(std::move(object)));
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Object>
cublasStatus_t takeBack(Object &object) {
  destroy(&object);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set(void *handle, int attribute, const void *value, size_t bytes, bool isWide) {
  if (bytes != (isWide ? 8 : 4))
    return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&(attributesOf(handle)[attribute] = 0), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

bool isAligned(const void *pointer, uint64_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

/// The words of an algorithm: the most that the search allowed it to demand.
enum AlgorithmWord {
  AlignmentA,
  AlignmentB,
  AlignmentC,
  AlignmentD,
  WorkspaceBytes,
  Number,
  Parts
};

} // namespace

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }
const char *cublasLtGetStatusString(cublasStatus_t) { return "mock failure"; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) { return give(handle, Attributes()); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return takeBack(attributesOf(handle)); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  if (compute != CUBLAS_COMPUTE_32F || scale != CUDA_R_32F)
    return CUBLAS_STATUS_NOT_SUPPORTED;
  return give(operation, Attributes());
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return takeBack(attributesOf(operation));
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void *value, size_t bytes) {
  return set(operation, attribute, value, bytes,
             attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER ||
                 attribute == CUBLASLT_MATMUL_DESC_A_SCALE_POINTER ||
                 attribute == CUBLASLT_MATMUL_DESC_B_SCALE_POINTER);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  Layout made = {type == CUDA_R_16BF, static_cast<int64_t>(rows), static_cast<int64_t>(columns),
                 leading};
  made.isFp8 = type == CUDA_R_8F_E4M3;
  return leading < made.rows ? CUBLAS_STATUS_INVALID_VALUE : give(layout, made);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void *value, size_t bytes) {
  if (attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT && bytes == 4)
    std::memcpy(&layoutOf(layout).batch, value, bytes);
  else if (attribute == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET && bytes == 8)
    std::memcpy(&layoutOf(layout).spacing, value, bytes);
  else
    return CUBLAS_STATUS_INVALID_VALUE;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return takeBack(layoutOf(layout));
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *preference) {
  return give(preference, Attributes{{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 256},
                                     {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 256},
                                     {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 256},
                                     {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 256},
                                     {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                      CUBLASLT_REDUCTION_SCHEME_MASK}});
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return takeBack(attributesOf(preference));
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void *value, size_t bytes) {
  return set(preference, attribute, value, bytes,
             attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t preference, int most,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int *found) {
  if (!layoutOf(a).isBf16 && !layoutOf(a).isFp8 && layoutOf(c).isBf16)
    return CUBLAS_STATUS_NOT_SUPPORTED;
  Attributes &allowed = attributesOf(preference);
  *found = std::min<int>(most, gpu.algorithmSeconds.size());
  bool maySplit = allowed[CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK] != 0;
  for (int index = 0; index < *found; ++index)
    results[index] = {{{allowed[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES],
                        allowed[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES],
                        allowed[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES],
                        allowed[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES],
                        allowed[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES],
                        static_cast<uint64_t>(index), maySplit ? gpu.algorithmParts[index] : 0}}};
  ++gpu.plans;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t *algorithm,
                                                    cublasLtMatmulAlgoConfigAttributes_t attribute,
                                                    void *value, size_t bytes, size_t *written) {
  if (attribute != CUBLASLT_ALGO_CONFIG_SPLITK_NUM || bytes != sizeof(int32_t))
    return CUBLAS_STATUS_INVALID_VALUE;
  *static_cast<int32_t *>(value) = static_cast<int32_t>(algorithm->data[Parts]);
  *written = bytes;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void *alpha,
                              const void *a, cublasLtMatrixLayout_t aLayout, const void *b,
                              cublasLtMatrixLayout_t bLayout, const void *beta, const void *c,
                              cublasLtMatrixLayout_t cLayout, void *d,
                              cublasLtMatrixLayout_t dLayout, const cublasLtMatmulAlgo_t *algorithm,
                              void *workspace, size_t workspaceBytes, cudaStream_t stream) {
  Attributes &attributes = attributesOf(operation);
  bool aFlipped = attributes[CUBLASLT_MATMUL_DESC_TRANSA] == CUBLAS_OP_T;
  bool bFlipped = attributes[CUBLASLT_MATMUL_DESC_TRANSB] == CUBLAS_OP_T;
  const void *bias = attributes[CUBLASLT_MATMUL_DESC_EPILOGUE] == CUBLASLT_EPILOGUE_BIAS
                         ? std::bit_cast<void *>(attributes[CUBLASLT_MATMUL_DESC_BIAS_POINTER])
                         : nullptr;
  Layout aIs = layoutOf(aLayout), bIs = layoutOf(bLayout), cIs = layoutOf(cLayout);
  Layout dIs = layoutOf(dLayout);
  int64_t m = dIs.rows, n = dIs.columns, k = aFlipped ? aIs.rows : aIs.columns;
  const uint64_t *demands = algorithm->data;
  if (m != (aFlipped ? aIs.columns : aIs.rows) || n != (bFlipped ? bIs.rows : bIs.columns) ||
      k != (bFlipped ? bIs.columns : bIs.rows) || aIs.batch != dIs.batch ||
      bIs.batch != dIs.batch || cIs.batch != dIs.batch || cIs.rows != m || cIs.columns != n ||
      cIs.isBf16 != dIs.isBf16 || !isOnDevice(c, cIs.bytes()) || !isOnDevice(a, aIs.bytes()) ||
      !isOnDevice(b, bIs.bytes()) || !isOnDevice(d, dIs.bytes()) ||
      !isAligned(a, demands[AlignmentA]) || !isAligned(b, demands[AlignmentB]) ||
      !isAligned(c, demands[AlignmentC]) || !isAligned(d, demands[AlignmentD]) ||
      !isAligned(workspace, 256) || workspaceBytes < demands[WorkspaceBytes])
    return CUBLAS_STATUS_INVALID_VALUE;
  Scales aScales{std::bit_cast<float *>(attributes[CUBLASLT_MATMUL_DESC_A_SCALE_POINTER]),
                 attributes[CUBLASLT_MATMUL_DESC_A_SCALE_MODE], k, m};
  Scales bScales{std::bit_cast<float *>(attributes[CUBLASLT_MATMUL_DESC_B_SCALE_POINTER]),
                 attributes[CUBLASLT_MATMUL_DESC_B_SCALE_MODE], k, n};
  if (aIs.isFp8 && (!aFlipped || bFlipped || aIs.leading % 16 != 0 || bIs.leading % 16 != 0))
    return CUBLAS_STATUS_NOT_SUPPORTED;

  // A library's first call may load code and allocate, which a capture need not survive.
  uint64_t &hasRun = attributes[-1 - static_cast<int>(demands[Number])];
  if (isCapturing(stream) && hasRun == 0)
    return CUBLAS_STATUS_EXECUTION_FAILED;
  hasRun = 1;

  // As the real one does, with stages of 8.
  if (auto parts = static_cast<int64_t>(demands[Parts]); parts > 1 && k / parts % 8 == 0)
    k -= k % parts;
  gpu.lastAlgorithm = static_cast<int64_t>(demands[Number]);
  queue(stream, [seconds = gpu.algorithmSeconds[demands[Number]]] { gpu.clock += seconds; });
  launch(stream,
         [=, scale = *static_cast<const float *>(alpha), kept = *static_cast<const float *>(beta)] {
           std::fill_n(static_cast<char *>(workspace), workspaceBytes, -1);
           for (int64_t each = 0; each < dIs.batch; ++each)
             for (int64_t i = 0; i < m; ++i)
               for (int64_t j = 0; j < n; ++j) {
                 float sum = 0;
                 for (int64_t l = 0; l < k; ++l)
                   sum += aIs.read(a, each, i, l, aFlipped) * bIs.read(b, each, l, j, bFlipped) *
                          aScales.at(l, i) * bScales.at(l, j);
                 sum = scale * sum + (kept != 0 ? kept * cIs.read(c, each, i, j) : 0);
                 sum += bias ? readElement(bias, i, dIs.isBf16) : 0;
                 writeElement(d, dIs.indexOf(each, i, j), dIs.isBf16, sum);
               }
         });
  return CUBLAS_STATUS_SUCCESS;
}
