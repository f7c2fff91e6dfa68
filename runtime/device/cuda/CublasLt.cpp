// cuBLASLt is column-major, and reads each of our row-major views as its transpose. So we ask it
// for c^T = op(b)^T x op(a)^T: the operands change places and keep their own flags, and our bias,
// which runs along a row, runs down its columns as the epilogue requires.

#include "runtime/device/cuda/CudaLibraries.h"
#include "runtime/device/gpu/base/PlanKey.h"
#include "runtime/support/Error.h"

#include <cublasLt.h>

#include <map>

namespace lfc::runtime::gpu {
namespace {

struct Api {
  const Binding &binding;
  Library library{binding, fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR),
                  fmt::format("cuBLAS {}", CUBLAS_VER_MAJOR)};
  LFC_IMPORT(cublasLtCreate);
  LFC_IMPORT(cublasLtDestroy);
  LFC_IMPORT(cublasLtGetStatusString);
  LFC_IMPORT(cublasLtGetVersion);
  LFC_IMPORT(cublasLtMatmul);
  LFC_IMPORT(cublasLtMatmulAlgoConfigGetAttribute);
  LFC_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  LFC_IMPORT(cublasLtMatmulDescCreate);
  LFC_IMPORT(cublasLtMatmulDescDestroy);
  LFC_IMPORT(cublasLtMatmulDescSetAttribute);
  LFC_IMPORT(cublasLtMatmulPreferenceCreate);
  LFC_IMPORT(cublasLtMatmulPreferenceDestroy);
  LFC_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  LFC_IMPORT(cublasLtMatrixLayoutCreate);
  LFC_IMPORT(cublasLtMatrixLayoutDestroy);
  LFC_IMPORT(cublasLtMatrixLayoutSetAttribute);
};

struct Plan {
  Owned<cublasLtMatmulDesc_t> operation;
  /// Of our views of these names.
  Owned<cublasLtMatrixLayout_t> a, b, c, added;
  std::vector<cublasLtMatmulHeuristicResult_t> algorithms;
  size_t chosen = 0;
};

constexpr int mostAlgorithms = 8;

cudaDataType typeOf(const schema::View &view) {
  return view.type() == schema::ElementType::E4M3   ? CUDA_R_8F_E4M3
         : view.type() == schema::ElementType::BF16 ? CUDA_R_16BF
                                                    : CUDA_R_32F;
}

int32_t scaleModeOf(schema::Scaling scaling) {
  return scaling == schema::Scaling::Lines ? CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
                                           : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
}

/// What the library calls C, and adds to the matmul. Its D is our c.
const schema::View &addedIn(const schema::Gemm &gemm) {
  return gemm.addend() ? *gemm.addend() : *gemm.c();
}

int64_t innerSizeOf(const schema::Gemm &gemm) {
  return gemm.a()->shape()->Get(gemm.a()->shape()->size() - (gemm.transpose_a() ? 2 : 1));
}

class CublasLt final : public KernelLibrary {
public:
  CublasLt(const Gpu &gpu, Tuner &tuner) : gpu(gpu), tuner(tuner) {
    cublasLtHandle_t created = nullptr;
    check(api.cublasLtCreate(&created), "start");
    handle = {created, api.cublasLtDestroy};
  }

  Enqueue prepare(const schema::Command &call) override {
    const schema::Gemm &gemm = *call.operation_as_Gemm();
    Gpu::Workspace workspace = gpu.workspace(gemm.workspace());
    PlanKey key = planKey({gemm.a(), gemm.b(), gemm.c(), gemm.bias(), gemm.addend()},
                          {gemm.transpose_a(), gemm.transpose_b(), workspace.bytes,
                           gemm.scales() ? static_cast<uint64_t>(gemm.scales()->scaling()) : 0});
    bool isNew = !plans.contains(key);
    Plan &plan = isNew ? plans[key] = makePlan(gemm, workspace.bytes) : plans.at(key);
    Enqueue run = enqueueFor(gemm, plan, workspace);
    if (isNew)
      tuner.add(fmt::format("cuBLASLt {}", api.cublasLtGetVersion()), key,
                {plan.algorithms.size(),
                 [&plan](size_t index) {
                   plan.chosen = index;
                   return true;
                 },
                 run});
    return run;
  }

private:
  Enqueue enqueueFor(const schema::Gemm &gemm, const Plan &plan, Gpu::Workspace workspace) const {
    return [this, &gemm, workspace, &plan] {
      setAddresses(plan, gemm);
      float alpha = gemm.scale();
      float beta = gemm.addend() ? gemm.addend_scale() : gemm.accumulate() ? 1 : 0;
      // In place, the two layouts are one and the same.
      cublasLtMatrixLayout_t added = (gemm.addend() ? plan.added : plan.c).get();
      check(api.cublasLtMatmul(handle.get(), plan.operation.get(), &alpha,
                               gpu.at(gemm.b()->offset()), plan.b.get(), gpu.at(gemm.a()->offset()),
                               plan.a.get(), &beta, gpu.at(addedIn(gemm).offset()), added,
                               gpu.at(gemm.c()->offset()), plan.c.get(),
                               &plan.algorithms[plan.chosen].algo, workspace.data, workspace.bytes,
                               reinterpret_cast<cudaStream_t>(gpu.stream())),
            "multiply");
    };
  }

  void check(cublasStatus_t status, std::string_view action) const {
    if (status != CUBLAS_STATUS_SUCCESS)
      throw RunError("cuBLASLt could not {}: {}", action, api.cublasLtGetStatusString(status));
  }

  template <typename Value>
  void set(const Plan &plan, cublasLtMatmulDescAttributes_t attribute, Value value) const {
    check(api.cublasLtMatmulDescSetAttribute(plan.operation.get(), attribute,
                                             static_cast<const void *>(&value), sizeof(Value)),
          "describe a matmul");
  }

  /// The bias has c's type, which is the default.
  void setAddresses(const Plan &plan, const schema::Gemm &gemm) const {
    if (const schema::Scales *scales = gemm.scales()) {
      set(plan, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gpu.at(scales->b()->offset()));
      set(plan, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gpu.at(scales->a()->offset()));
    }
    if (!gemm.bias())
      return;
    set<uint32_t>(plan, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(plan, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gpu.at(gemm.bias()->offset()));
  }

  Owned<cublasLtMatrixLayout_t> layoutOf(const schema::View &view) const {
    uint32_t rowAxis = view.shape()->size() - 2;
    int64_t rows = view.shape()->Get(rowAxis), columns = view.shape()->Get(rowAxis + 1);
    cublasLtMatrixLayout_t layout = nullptr;
    check(api.cublasLtMatrixLayoutCreate(&layout, typeOf(view), columns, rows,
                                         rows == 1 ? columns : view.strides()->Get(rowAxis)),
          "describe a matrix");
    Owned<cublasLtMatrixLayout_t> owned(layout, api.cublasLtMatrixLayoutDestroy);
    auto describe = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
      check(api.cublasLtMatrixLayoutSetAttribute(layout, attribute, &value, sizeof value),
            "describe a batch");
    };
    if (rowAxis > 0) {
      describe(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(view.shape()->Get(0)));
      describe(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t{view.strides()->Get(0)});
    }
    return owned;
  }

  Owned<cublasLtMatmulPreference_t> preferenceFor(const schema::Gemm &gemm, uint64_t workspaceBytes,
                                                  bool maySplit) const {
    cublasLtMatmulPreference_t created = nullptr;
    check(api.cublasLtMatmulPreferenceCreate(&created), "start a search");
    Owned<cublasLtMatmulPreference_t> preference(created, api.cublasLtMatmulPreferenceDestroy);
    auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(api.cublasLtMatmulPreferenceSetAttribute(created, attribute, &value, sizeof value),
            "narrow a search");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspaceBytes);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignmentOf(*gemm.b()));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignmentOf(*gemm.a()));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignmentOf(addedIn(gemm)));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignmentOf(*gemm.c()));
    if (!maySplit)
      prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_NONE});
    else if (gemm.c()->type() == schema::ElementType::BF16) // others would round partial sums to it
      prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
             uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    return preference;
  }

  /// From cuBLAS 12.6.3 on, a kernel that splits k unevenly leaves the remainder out of the sum if
  /// each part is a whole number of its stages, which are multiples of 8. It is NVIDIA's 6580689.
  bool mayDropTail(const cublasLtMatmulAlgo_t &algorithm, int64_t k) const {
    int32_t parts = 0;
    size_t written = 0;
    check(api.cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
                                                   &parts, sizeof parts, &written),
          "describe an algorithm");
    return parts > 1 && k % parts != 0 && k / parts % 8 == 0;
  }

  std::vector<cublasLtMatmulHeuristicResult_t> findAlgorithms(const Plan &plan,
                                                              const schema::Gemm &gemm,
                                                              uint64_t workspaceBytes,
                                                              bool maySplit) const {
    std::vector<cublasLtMatmulHeuristicResult_t> algorithms(mostAlgorithms);
    int found = 0;
    cublasStatus_t status = api.cublasLtMatmulAlgoGetHeuristic(
        handle.get(), plan.operation.get(), plan.b.get(), plan.a.get(), plan.added.get(),
        plan.c.get(), preferenceFor(gemm, workspaceBytes, maySplit).get(), mostAlgorithms,
        algorithms.data(), &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED)
      check(status, "choose an algorithm");
    algorithms.resize(found);
    std::erase_if(algorithms, [&](const cublasLtMatmulHeuristicResult_t &each) {
      return each.state != CUBLAS_STATUS_SUCCESS || mayDropTail(each.algo, innerSizeOf(gemm));
    });
    return algorithms;
  }

  Plan makePlan(const schema::Gemm &gemm, uint64_t workspaceBytes) const {
    // Unlike CUBLAS_COMPUTE_32F_FAST_TF32, this keeps all of an f32's bits.
    cublasLtMatmulDesc_t operation = nullptr;
    check(api.cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
          "describe a matmul");
    Plan plan = {.operation = {operation, api.cublasLtMatmulDescDestroy},
                 .a = layoutOf(*gemm.a()),
                 .b = layoutOf(*gemm.b()),
                 .c = layoutOf(*gemm.c()),
                 .added = layoutOf(addedIn(gemm))};
    set<int32_t>(plan, CUBLASLT_MATMUL_DESC_TRANSA, gemm.transpose_b() ? CUBLAS_OP_T : CUBLAS_OP_N);
    set<int32_t>(plan, CUBLASLT_MATMUL_DESC_TRANSB, gemm.transpose_a() ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (gemm.scales() && gemm.scales()->scaling() != schema::Scaling::Tensor) {
      set(plan, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, scaleModeOf(gemm.scales()->scaling()));
      set(plan, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, scaleModeOf(schema::Scaling::Lines));
    }
    setAddresses(plan, gemm); // the search reads their alignment

    for (bool maySplit : {true, false})
      if (plan.algorithms.empty())
        plan.algorithms = findAlgorithms(plan, gemm, workspaceBytes, maySplit);
    if (uint32_t rowAxis = gemm.c()->shape()->size() - 2; plan.algorithms.empty())
      throw InputError("cuBLASLt has no algorithm for a {} x {} x {} matmul from {} to {}{} within "
                       "{} bytes of workspace; update cuBLAS, or compile with another precision",
                       gemm.c()->shape()->Get(rowAxis), gemm.c()->shape()->Get(rowAxis + 1),
                       innerSizeOf(gemm), schema::EnumNameElementType(gemm.a()->type()),
                       schema::EnumNameElementType(gemm.c()->type()),
                       gemm.bias() ? " with a bias" : "", workspaceBytes);
    return plan;
  }

  const Gpu &gpu;
  Tuner &tuner;
  Api api{gpu.info.binding()};
  Owned<cublasLtHandle_t> handle;
  std::map<PlanKey, Plan> plans;
};

} // namespace

std::unique_ptr<KernelLibrary> openCublasLt(const Gpu &gpu, Tuner &tuner) {
  return std::make_unique<CublasLt>(gpu, tuner);
}

} // namespace lfc::runtime::gpu
