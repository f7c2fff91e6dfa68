#include "runtime/artifact/Workspace.h"
#include "runtime/device/cuda/CudaLibraries.h"
#include "runtime/device/cuda/cutlass/Launch.h"
#include "runtime/device/gpu/base/PlanKey.h"
#include "runtime/support/Error.h"

#include <cuda.h>

#include <array>

/// Declares `name` as the bytes of a file that nvcc wrote.
#define LFC_EMBED(name, path)                                                                      \
  asm(".pushsection .rodata\n.balign 64\n" #name ":\n.incbin \"" path "\"\n.popsection");          \
  extern "C" const std::byte name[] // NOLINT(bugprone-macro-parentheses)

LFC_EMBED(lfcSm80Kernels, LFC_CUTLASS_KERNELS "/Sm80.fatbin");
LFC_EMBED(lfcSm90Kernels, LFC_CUTLASS_KERNELS "/Sm90.fatbin");

namespace lfc::runtime::gpu {
namespace {

constexpr unsigned describingThreads = 256;
/// A kernel deals its tiles to its blocks in advance, and a block fills a multiprocessor. With one
/// block for each, a collective that holds even one doubles the time, as that block runs after the
/// rest. With three, the GPU hands them to whichever are free, and the loss is a third.
constexpr int blocksBesideCollectives = 3;
/// By `GroupedForm`.
constexpr std::array kernelNames = {"groupedRows", "groupedRowsTransposed", "groupedSumsOfRows",
                                    "groupedScaledRows"};

/// Hands out consecutive arrays of a workspace, each aligned as TMA descriptors must be.
class Carver {
public:
  explicit Carver(void *workspace) : start(static_cast<std::byte *>(workspace)) {}

  template <typename Element>
  void take(Element *&array, uint64_t count) {
    array = static_cast<Element *>(rest());
    used += (count * sizeof(Element) + 127) / 128 * 128;
  }
  void *rest() const { return start + used; }
  uint64_t usedBytes() const { return used; }

private:
  std::byte *start;
  uint64_t used = 0;
};

/// What the kernels assume without checking.
void checkViews(const schema::GroupedGemm &gemm, bool isSm90) {
  if (gemm.scales() && (!isSm90 || gemm.a()->shape()->Get(1) % scaledColumns != 0 ||
                        gemm.c()->shape()->Get(1) % scaledColumns != 0))
    throw InputError("CUTLASS's grouped FP8 matmul needs sm_90, and rows that are multiples of {} "
                     "elements; compile the artifact again",
                     scaledColumns);
  for (const schema::View *view : {gemm.a(), gemm.b(), gemm.c()}) {
    bool hasOwnType = view == gemm.c() ? gemm.sums_rows() : gemm.scales() != nullptr;
    if ((!hasOwnType && view->type() != schema::ElementType::BF16) || alignmentOf(*view) < 16 ||
        *view->shape()->rbegin() % schema::groupedGemmColumns != 0)
      throw InputError("CUTLASS's grouped matmul needs bf16 rows that start at multiples of 16 "
                       "bytes, which the tensor at offset {} does not have; compile the artifact "
                       "again",
                       view->offset());
  }
}

class CutlassKernels final : public KernelLibrary {
public:
  /// For a chip after sm_90, the driver compiles sm_80's kernels from their PTX.
  CutlassKernels(const Gpu &gpu, bool besideCollectives)
      : gpu(gpu), blocksPerMultiprocessor(besideCollectives ? blocksBesideCollectives : 1),
        isSm90(gpu.info.version == "9.0") {
    Module loaded = nullptr;
    if (Status result = driver.loadModule(&loaded, isSm90 ? lfcSm90Kernels : lfcSm80Kernels))
      throw InputError("the driver cannot load CUTLASS's kernels: {}; update it to match the CUDA "
                       "toolkit that built this program",
                       driver.describe(result));
    module = {loaded, driver.unloadModule};
  }

  Enqueue prepare(const schema::Command &call) override {
    const schema::GroupedGemm &gemm = *call.operation_as_GroupedGemm();
    checkViews(gemm, isSm90);
    Gpu::Workspace workspace = gpu.workspace(gemm.workspace());
    Carver carver(workspace.data ? workspace.data : gpu.at(0));
    GroupedMatmul matmul = matmulOf(gemm, carver);
    KernelLaunch launch;
    // On sm_90 each block has TMA descriptors in the workspace.
    for (int each = blocksPerMultiprocessor; each > 0; --each) {
      int blocks = each * gpu.info.multiprocessors;
      launch = isSm90 ? sm90Launch(driver, matmul, carver.rest(), blocks)
                      : KernelLaunch{static_cast<unsigned>(blocks), sm80Threads, sm80SharedBytes,
                                     bytesOf(matmul)};
      if (carver.usedBytes() + launch.scratchBytes <= workspace.bytes)
        break;
    }
    if (uint64_t needed = carver.usedBytes() + launch.scratchBytes; needed > workspace.bytes)
      throw InputError("a grouped matmul needs {} bytes of workspace, and the artifact has {}; "
                       "compile it again",
                       needed, workspace.bytes);
    return [describe = prepareLaunch("describeGroups", {1, describingThreads, 0, bytesOf(matmul)}),
            multiply = prepareLaunch(kernelNames[static_cast<size_t>(matmul.form)], launch)] {
      describe();
      multiply();
    };
  }

private:
  GroupedMatmul matmulOf(const schema::GroupedGemm &gemm, Carver &carver) const {
    GroupedMatmul matmul{
        .form = gemm.scales()        ? GroupedForm::ScaledRows
                : gemm.sums_rows()   ? GroupedForm::SumsOfRows
                : gemm.transpose_b() ? GroupedForm::RowsTransposed
                                     : GroupedForm::Rows,
        .accumulate = gemm.accumulate(),
        .groups = static_cast<int32_t>((gemm.sums_rows() ? gemm.c() : gemm.b())->shape()->Get(0)),
        .rows = static_cast<int32_t>(gemm.a()->shape()->Get(0)),
        .aColumns = static_cast<int32_t>(gemm.a()->shape()->Get(1)),
        .cColumns = static_cast<int32_t>(*gemm.c()->shape()->rbegin()),
        .offsets = static_cast<const int32_t *>(gpu.at(gemm.offsets()->offset())),
        .a = gpu.at(gemm.a()->offset()),
        .b = gpu.at(gemm.b()->offset()),
        .c = gpu.at(gemm.c()->offset())};
    if (const schema::Scales *scales = gemm.scales()) {
      matmul.aScales = static_cast<float *>(gpu.at(scales->a()->offset()));
      matmul.bScales = static_cast<float *>(gpu.at(scales->b()->offset()));
    }
    GroupTable &table = matmul.table;
    carver.take(table.extents, matmul.groups);
    for (void ***addresses : {&table.a, &table.b, &table.c, &table.aScales, &table.bScales})
      carver.take(*addresses, matmul.groups);
    for (int64_t **strides : {&table.aStrides, &table.bStrides, &table.cStrides})
      carver.take(*strides, matmul.groups);
    carver.take(matmul.zeros, int64_t{matmul.aColumns} + matmul.cColumns);
    return matmul;
  }

  Enqueue prepareLaunch(const char *name, const KernelLaunch &launch) const {
    Function function = nullptr;
    driver.check(driver.findKernel(&function, module.get(), name), "find a kernel of CUTLASS");
    driver.check(cuFuncSetAttribute(reinterpret_cast<CUfunction>(function),
                                    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    static_cast<int>(launch.sharedBytes)),
                 "give a grouped matmul its shared memory");
    return [this, function, own = launch]() mutable {
      void *argument = own.argument.data();
      driver.check(driver.launch(function, own.blocks, own.blockRows, 1, own.threads, 1, 1,
                                 own.sharedBytes, gpu.stream(), &argument, nullptr),
                   "launch a grouped matmul");
    };
  }

  const Gpu &gpu;
  const Driver &driver = gpu.driver;
  const Library &library = driver.library;
  LFC_IMPORT(cuFuncSetAttribute);
  int blocksPerMultiprocessor;
  bool isSm90;
  Owned<Module> module;
};

} // namespace

std::unique_ptr<KernelLibrary> openCutlass(const Gpu &gpu, bool besideCollectives) {
  return std::make_unique<CutlassKernels>(gpu, besideCollectives);
}

} // namespace lfc::runtime::gpu
