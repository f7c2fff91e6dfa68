// A BLAS is column-major, and reads each of our row-major views as its transpose. So we ask it for
// c^T = op(b)^T x op(a)^T. It adds a matmul to nothing but its result, so a bias or an addend is
// put there first, and the sum is still rounded once.

#include "runtime/device/gpu/Libraries.h"

#include <limits>
#include <utility>

namespace lfc::runtime::gpu {
namespace {

using schema::ElementType;
using Handle = struct OpaqueBlas *;

struct Api {
  Library library;
  Call<Handle *> create = library.required("create");
  Call<Handle> destroy = library.required("destroy");
  Call<Handle, Stream> setStream = library.required("set_stream");
  Call<Handle, void *, size_t> setWorkspace = library.optional("set_workspace");
  Call<Handle, int> setMathMode = library.optional("set_math_mode");
  Call<Handle, int> setAtomicsMode = library.optional("set_atomics_mode");
  Call<Handle, int, int, int, int, int, const float *, const void *, int, int, const void *, int,
       int, const float *, void *, int, int, int, int>
      gemm = library.required("gemm");
  Call<Handle, int, int, int, int, int, const float *, const void *, int, int, int64_t,
       const void *, int, int, int64_t, const float *, void *, int, int, int64_t, int, int, int>
      batchedGemm = library.required("batched_gemm");
  int plain = library.value("plain"), transposed = library.value("transposed"),
      f32 = library.value("f32"), bf16 = library.value("bf16"),
      computeF32 = library.value("compute_f32"), algorithm = library.value("algorithm");
};

/// As it is stored. Strides count elements.
struct Matrix {
  void *data;
  int type, rows, columns, rowStride;
  int64_t batchStride = 0;
  bool isTransposed = false;
};

int narrowed(int64_t size) {
  if (size > std::numeric_limits<int>::max())
    throw InputError("a matmul has a size of {}, and a BLAS takes less than 2^31; lower "
                     "micro_batch_size",
                     size);
  return static_cast<int>(size);
}

/// Its bytes if it has no gaps, and else 0.
uint64_t denseBytes(const schema::View &view) {
  int64_t elements = 1;
  for (uint32_t axis = view.shape()->size(); axis-- > 0; elements *= view.shape()->Get(axis))
    if (view.shape()->Get(axis) > 1 && view.strides()->Get(axis) != elements)
      return 0;
  return elements * elementBytes(view.type());
}

class Blas final : public KernelLibrary {
public:
  explicit Blas(const Gpu &gpu) : gpu(gpu), api{{gpu.info.binding(), "products"}} {
    Handle created = nullptr;
    check(api.create(&created), "start");
    handle = {created, api.destroy};
    check(api.setStream(created, gpu.stream()), "take a stream");
    if (api.setMathMode)
      check(api.setMathMode(created, api.library.value("math_mode")), "set its math mode");
    // Sums in a changing order would let replicas drift apart.
    if (api.setAtomicsMode)
      check(api.setAtomicsMode(created, api.library.value("no_atomics")), "give up atomics");
  }

  Enqueue prepare(const schema::Command &call) override {
    const schema::Gemm &gemm = *call.operation_as_Gemm();
    if (gemm.scales())
      throw InputError("a plain BLAS has no FP8 matmuls; compile the artifact again");
    Matrix c = matrixOf(*gemm.c());
    int batch = gemm.c()->shape()->size() > 2 ? narrowed(gemm.c()->shape()->Get(0)) : 0;
    float beta = gemm.addend() ? gemm.addend_scale() : gemm.accumulate() || gemm.bias() ? 1 : 0;
    Enqueue matmul =
        multiply(matrixOf(*gemm.a(), gemm.transpose_a()), matrixOf(*gemm.b(), gemm.transpose_b()),
                 c, batch, gemm.scale(), beta);
    Enqueue start = gemm.bias() ? addBias(gemm, c) : gemm.addend() ? placeAddend(gemm) : nullptr;
    return [this, start, matmul, workspace = gpu.workspace(gemm.workspace())] {
      if (api.setWorkspace)
        check(api.setWorkspace(handle.get(), workspace.data, workspace.bytes), "take a workspace");
      if (start)
        start();
      matmul();
    };
  }

private:
  void check(Status status, std::string_view action) const {
    if (status != 0)
      throw RunError("the BLAS of {} could not {}: status {}", api.library.binding.target, action,
                     status);
  }

  Matrix matrixOf(const schema::View &view, bool isTransposed = false) const {
    uint32_t rowAxis = view.shape()->size() - 2;
    int rows = narrowed(view.shape()->Get(rowAxis));
    int columns = narrowed(view.shape()->Get(rowAxis + 1));
    return {gpu.at(view.offset()),
            view.type() == ElementType::BF16 ? api.bf16 : api.f32,
            rows,
            columns,
            rows == 1 ? columns : narrowed(view.strides()->Get(rowAxis)),
            view.strides()->Get(0),
            isTransposed};
  }

  /// `batch` is 0 for plain matrices.
  Enqueue multiply(Matrix a, Matrix b, Matrix c, int batch, float alpha, float beta) const {
    int formA = a.isTransposed ? api.transposed : api.plain;
    int formB = b.isTransposed ? api.transposed : api.plain;
    int depth = a.isTransposed ? a.rows : a.columns;
    std::string action = fmt::format("multiply {} x {} x {} from type {} to type {}", c.rows,
                                     c.columns, depth, a.type, c.type);
    return [=, this] {
      check(batch == 0
                ? api.gemm(handle.get(), formB, formA, c.columns, c.rows, depth, &alpha, b.data,
                           b.type, b.rowStride, a.data, a.type, a.rowStride, &beta, c.data, c.type,
                           c.rowStride, api.computeF32, api.algorithm)
                : api.batchedGemm(handle.get(), formB, formA, c.columns, c.rows, depth, &alpha,
                                  b.data, b.type, b.rowStride, b.batchStride, a.data, a.type,
                                  a.rowStride, a.batchStride, &beta, c.data, c.type, c.rowStride,
                                  c.batchStride, batch, api.computeF32, api.algorithm),
            action);
    };
  }

  /// As the matmul of a column of ones and the bias. A longer column serves, so a shorter copy of
  /// a command allocates nothing.
  Enqueue addBias(const schema::Gemm &gemm, const Matrix &c) {
    auto longer = ones.lower_bound({c.type, c.rows});
    Owned<void *> &column = longer != ones.end() && longer->first.first == c.type
                                ? longer->second
                                : ones[{c.type, c.rows}];
    if (!column && gemm.c()->type() == ElementType::BF16)
      column = constantOf(std::vector<uint16_t>(c.rows, 0x3F80));
    else if (!column)
      column = constantOf(std::vector<float>(c.rows, 1));
    return multiply({column.get(), c.type, 1, c.rows, c.rows, 0, /*isTransposed=*/true},
                    {gpu.at(gemm.bias()->offset()), c.type, 1, c.columns, c.columns}, c, 0, 1,
                    gemm.accumulate() ? 1 : 0);
  }

  template <typename Element>
  Owned<void *> constantOf(const std::vector<Element> &values) const {
    return gpu.makeConstant(std::as_bytes(std::span(values)));
  }

  Enqueue placeAddend(const schema::Gemm &gemm) const {
    uint64_t from = gemm.addend()->offset(), to = gemm.c()->offset(), bytes = denseBytes(*gemm.c());
    if (bytes == 0 || denseBytes(*gemm.addend()) != bytes)
      throw InputError("a plain BLAS needs a matmul's addend and result to be dense; compile the "
                       "artifact again");
    if (from == to)
      return nullptr;
    return [=, this] { gpu.copy(from, to, bytes, gpu.stream()); };
  }

  const Gpu &gpu;
  Api api;
  Owned<Handle> handle;
  /// By type and count.
  std::map<std::pair<int, int>, Owned<void *>> ones;
};

} // namespace

std::unique_ptr<KernelLibrary> openBlas(const Gpu &gpu) { return std::make_unique<Blas>(gpu); }

} // namespace lfc::runtime::gpu
