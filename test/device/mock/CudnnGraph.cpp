#include "test/device/mock/CudnnGraph.h"

#include "runtime/device/cuda/CudnnPlan.h"

#include "test/device/Bf16.h"
#include "test/device/Philox.h"
#include "test/device/mock/MockGpu.h"

#include <array>
#include <stdexcept>
#include <string>

namespace lfc::test::mock {
namespace {

using Index = std::array<int64_t, 4>;

template <typename Body>
void forEachIndex(Index shape, const Body &body) {
  for (int64_t flat = 0; flat < shape[0] * shape[1] * shape[2] * shape[3]; ++flat)
    body(Index{flat / shape[3] / shape[2] / shape[1], flat / shape[3] / shape[2] % shape[1],
               flat / shape[3] % shape[2], flat % shape[3]});
}

/// A scalar has fewer dimensions than four.
Index listOf(const Descriptor &tensor, cudnnBackendAttributeName_t name) {
  std::vector<int64_t> values = tensor.list<int64_t>(name);
  values.insert(values.begin(), 4 - values.size(), 1);
  return {values[0], values[1], values[2], values[3]};
}

/// What is neither read nor computed is NaN, and spoils whatever uses it.
struct Tensor {
  explicit Tensor(const Descriptor &descriptor)
      : shape(listOf(descriptor, CUDNN_ATTR_TENSOR_DIMENSIONS)),
        values(shape[0] * shape[1] * shape[2] * shape[3], NAN) {}

  /// An index into a larger shape. Each element stands for a run of it, which is how cuDNN both
  /// broadcasts and groups heads.
  double &at(Index index, Index larger) {
    int64_t flat = 0;
    for (int axis = 0; axis < 4; ++axis)
      flat = flat * shape[axis] + index[axis] * shape[axis] / larger[axis];
    return values.at(flat);
  }
  double &at(Index index) { return at(index, shape); }

  Index shape;
  std::vector<double> values;
};

double pointwise(cudnnPointwiseMode_t mode, double x, double b, double condition) {
  switch (mode) {
  case CUDNN_POINTWISE_IDENTITY:
    return x;
  case CUDNN_POINTWISE_ADD:
    return x + b;
  case CUDNN_POINTWISE_SUB:
    return x - b;
  case CUDNN_POINTWISE_MUL:
    return x * b;
  case CUDNN_POINTWISE_DIV:
    return x / b;
  case CUDNN_POINTWISE_EXP:
    return std::exp(x);
  case CUDNN_POINTWISE_LOG:
    return std::log(x);
  case CUDNN_POINTWISE_TANH_FWD:
    return std::tanh(x);
  case CUDNN_POINTWISE_LOGICAL_AND:
    return x != 0 && b != 0;
  case CUDNN_POINTWISE_CMP_LT:
    return x < b;
  case CUDNN_POINTWISE_CMP_GT:
    return x > b;
  case CUDNN_POINTWISE_CMP_GE:
    return x >= b;
  case CUDNN_POINTWISE_BINARY_SELECT:
    return condition != 0 ? x : b;
  default:
    throw std::logic_error("pointwise mode " + std::to_string(mode));
  }
}

class Interpreter {
public:
  /// The first matmul, which gives the scores, has the count of each sequence's queries and keys.
  Interpreter(const std::vector<Descriptor *> &ops, const std::map<int64_t, void *> &addresses)
      : addresses(addresses) {
    for (const Descriptor *op : ops)
      if (op->type == CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR) {
        const Descriptor &x = op->child(CUDNN_ATTR_OPERATION_REDUCTION_XDESC);
        const Descriptor &y = op->child(CUDNN_ATTR_OPERATION_REDUCTION_YDESC);
        groupSizes[uidOf(x)] =
            listOf(x, CUDNN_ATTR_TENSOR_DIMENSIONS)[1] / listOf(y, CUDNN_ATTR_TENSOR_DIMENSIONS)[1];
      }
    for (const Descriptor *op : ops) {
      bool isWhole = op->type == CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR;
      if (!isWhole && op->type != CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
        continue;
      queryCounts =
          arrayAt<int32_t>(*op, isWhole ? CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_QDESC
                                        : CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC);
      keyCounts = arrayAt<int32_t>(*op, isWhole ? CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_KVDESC
                                                : CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC);
      break;
    }
  }

  void run(const Descriptor &op) {
    switch (op.type) {
    case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR:
      return multiply(op);
    case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR:
      return map(op);
    case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR:
      return reduce(op);
    case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR:
      return transpose(op);
    case CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR:
      return attend(op);
    case CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR:
      return draw(op);
    default:
      throw std::logic_error("operation " + std::to_string(op.type));
    }
  }

private:
  static int64_t uidOf(const Descriptor &tensor) {
    return tensor.get<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID);
  }

  /// Null if the descriptor has no such tensor.
  template <typename Element>
  const Element *arrayAt(const Descriptor &owner, cudnnBackendAttributeName_t name) const {
    return owner.attributes.contains(name)
               ? static_cast<const Element *>(addresses.at(uidOf(owner.child(name))))
               : nullptr;
  }

  /// Calls `body(index, address, is bf16)` for each element in memory. A ragged tensor has none
  /// beyond a sequence's length.
  template <typename Body>
  void forEachStored(const Descriptor &tensor, const Body &body) {
    Index shape = listOf(tensor, CUDNN_ATTR_TENSOR_DIMENSIONS);
    Index strides = listOf(tensor, CUDNN_ATTR_TENSOR_STRIDES);
    bool isBf16 = tensor.get<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE) == CUDNN_DATA_BFLOAT16;
    const auto *starts = arrayAt<int64_t>(tensor, CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC);
    int tokenAxis = strides[3] == 1 ? 2 : 3;
    if (starts && uidOf(tensor) == runtime::gpu::Port::Q)
      queryStride = strides[tokenAxis];
    if (starts && uidOf(tensor) == runtime::gpu::Port::Dq && strides[tokenAxis] != queryStride)
      throw std::logic_error("cuDNN 9.19 gives a wrong ragged dq unless q has its strides");
    int64_t group = groupSizes.contains(uidOf(tensor)) ? groupSizes.at(uidOf(tensor)) : 1;
    auto startOf = [&](int64_t slot) { return starts ? starts[slot] * group : slot * strides[0]; };
    forEachIndex(shape, [&](Index i) {
      if (starts && (queryCounts[i[0]] < 0 || queryCounts[i[0]] > shape[tokenAxis] ||
                     startOf(i[0] + 1) < startOf(i[0]) + queryCounts[i[0]] * strides[tokenAxis]))
        throw std::logic_error("a ragged sequence does not fit its slot");
      if (starts && i[tokenAxis] >= queryCounts[i[0]])
        return;
      int64_t position = startOf(i[0]) + i[1] * strides[1] + i[2] * strides[2] + i[3] * strides[3];
      body(i, static_cast<char *>(addresses.at(uidOf(tensor))) + position * (isBf16 ? 2 : 4),
           isBf16);
    });
  }

  Tensor &read(const Descriptor &op, cudnnBackendAttributeName_t name) {
    const Descriptor &descriptor = op.child(name);
    auto [entry, isNew] = tensors.try_emplace(uidOf(descriptor), descriptor);
    Tensor &tensor = entry->second;
    auto type = descriptor.get<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE);
    // These chips' backward kernels misread a ragged lse, though cuDNN 9.19 compiles them.
    bool isMisread = (gpu.major == 8 || gpu.major == 12) && type == CUDNN_DATA_FLOAT &&
                     descriptor.attributes.contains(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC);
    if (isNew && !isMisread)
      forEachStored(descriptor, [&](Index index, void *element, bool isBf16) {
        tensor.at(index) = type == CUDNN_DATA_INT32
                               ? static_cast<double>(*static_cast<int32_t *>(element))
                               : readElement(element, 0, isBf16);
      });
    return tensor;
  }

  /// `element(index, shape)` gives each of the result's values. Rows beyond a sequence's count of
  /// `rows` are left as they were in memory.
  template <typename Element>
  void write(const Descriptor &op, cudnnBackendAttributeName_t name, const Element &element,
             const int32_t *rows = nullptr) {
    const Descriptor &descriptor = op.child(name);
    Tensor &tensor = tensors.try_emplace(uidOf(descriptor), descriptor).first->second;
    auto isWritten = [&](Index index) { return !rows || index[2] < rows[index[0]]; };
    forEachIndex(tensor.shape, [&](Index index) {
      if (isWritten(index))
        tensor.at(index) = element(index, tensor.shape);
    });
    if (addresses.contains(uidOf(descriptor)))
      forEachStored(descriptor, [&](Index index, void *stored, bool isBf16) {
        if (isWritten(index))
          writeElement(stored, 0, isBf16, tensor.at(index));
      });
  }

  void multiply(const Descriptor &op) {
    Tensor &a = read(op, CUDNN_ATTR_OPERATION_MATMUL_ADESC);
    Tensor &b = read(op, CUDNN_ATTR_OPERATION_MATMUL_BDESC);
    const auto *columns = arrayAt<int32_t>(op, CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC);
    const auto *depths = arrayAt<int32_t>(op, CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC);
    auto element = [&](Index i, Index shape) -> double {
      int64_t depth = depths ? depths[i[0]] : a.shape[3];
      if (depth <= 0 || (columns && i[3] >= columns[i[0]])) // as for queries that have no keys
        return NAN;
      double sum = 0;
      for (int64_t k = 0; k < depth; ++k)
        sum += a.at({i[0], i[1], i[2], k}) *
               b.at({i[0], i[1], k, i[3]}, {shape[0], shape[1], a.shape[3], shape[3]});
      return sum;
    };
    write(op, CUDNN_ATTR_OPERATION_MATMUL_CDESC, element,
          arrayAt<int32_t>(op, CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC));
  }

  /// A forward pass with no mask but the lengths, which the frontend gives as one operation.
  void attend(const Descriptor &op) {
    Tensor &q = read(op, CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC);
    Tensor &k = read(op, CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC);
    Tensor &v = read(op, CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC);
    double scale = read(op, CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC).values.at(0);
    // The sum over a query's keys of exp(score) x factor(kv head, key).
    auto weigh = [&](Index i, const auto &factor) {
      int64_t head = i[1] * k.shape[1] / q.shape[1];
      double sum = 0;
      for (int64_t key = 0; key < (keyCounts ? keyCounts[i[0]] : k.shape[2]); ++key) {
        double score = 0;
        for (int64_t at = 0; at < q.shape[3]; ++at)
          score += q.at({i[0], i[1], i[2], at}) * k.at({i[0], head, key, at});
        sum += std::exp(scale * score) * factor(head, key);
      }
      return sum;
    };
    auto total = [&](Index i) { return weigh(i, [](int64_t, int64_t) { return 1; }); };
    auto output = [&](Index i, Index) {
      return weigh(i, [&](int64_t head, int64_t key) { return v.at({i[0], head, key, i[3]}); }) /
             total(i);
    };
    write(op, CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, output, queryCounts);
    write(
        op, CUDNN_ATTR_OPERATION_SDPA_FWD_STATSDESC,
        [&](Index i, Index) { return std::log(total(i)); }, queryCounts);
  }

  void map(const Descriptor &op) {
    const Descriptor &settings = op.child(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
    auto mode = settings.get<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE);
    if (mode == CUDNN_POINTWISE_TANH_BWD)
      return write(op, CUDNN_ATTR_OPERATION_POINTWISE_DXDESC, [&](Index index, Index) {
        double y = std::tanh(read(op, CUDNN_ATTR_OPERATION_POINTWISE_XDESC).at(index));
        return read(op, CUDNN_ATTR_OPERATION_POINTWISE_DYDESC).at(index) * (1 - y * y);
      });
    write(op, CUDNN_ATTR_OPERATION_POINTWISE_YDESC, [&](Index index, Index shape) -> double {
      if (mode == CUDNN_POINTWISE_GEN_INDEX)
        return index[settings.get<int64_t>(CUDNN_ATTR_POINTWISE_AXIS)];
      auto operand = [&](cudnnBackendAttributeName_t name) {
        return op.attributes.contains(name) ? read(op, name).at(index, shape) : 0;
      };
      return pointwise(mode, operand(CUDNN_ATTR_OPERATION_POINTWISE_XDESC),
                       operand(CUDNN_ATTR_OPERATION_POINTWISE_BDESC),
                       operand(CUDNN_ATTR_OPERATION_POINTWISE_TDESC));
    });
  }

  void reduce(const Descriptor &op) {
    bool isMaximum =
        op.child(CUDNN_ATTR_OPERATION_REDUCTION_DESC).get<int>(CUDNN_ATTR_REDUCTION_OPERATOR) ==
        CUDNN_REDUCE_TENSOR_MAX;
    Tensor &x = read(op, CUDNN_ATTR_OPERATION_REDUCTION_XDESC);
    Tensor y(op.child(CUDNN_ATTR_OPERATION_REDUCTION_YDESC));
    y.values.assign(y.values.size(), isMaximum ? -INFINITY : 0);
    forEachIndex(x.shape, [&](Index index) {
      double &total = y.at(index, x.shape);
      total = isMaximum ? std::max(total, x.at(index)) : total + x.at(index);
    });
    write(op, CUDNN_ATTR_OPERATION_REDUCTION_YDESC, [&](Index i, Index) { return y.at(i); });
  }

  /// Attention reshapes only to swap the last two dimensions.
  void transpose(const Descriptor &op) {
    Tensor &x = read(op, CUDNN_ATTR_OPERATION_RESHAPE_XDESC);
    write(op, CUDNN_ATTR_OPERATION_RESHAPE_YDESC,
          [&](Index i, Index) { return x.at({i[0], i[1], i[3], i[2]}); });
  }

  void draw(const Descriptor &op) {
    auto scalar = [&](cudnnBackendAttributeName_t name) {
      return *static_cast<uint64_t *>(addresses.at(uidOf(op.child(name))));
    };
    uint64_t seed = scalar(CUDNN_ATTR_OPERATION_RNG_SEED);
    uint64_t offset = scalar(CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC), drawn = 0;
    auto kept = op.child(CUDNN_ATTR_OPERATION_RNG_DESC)
                    .get<double>(CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY);
    write(op, CUDNN_ATTR_OPERATION_RNG_YDESC,
          [&](Index, Index) { return uniform(seed, offset, drawn++) >= 1 - kept; });
  }

  const std::map<int64_t, void *> &addresses;
  const int32_t *queryCounts = nullptr, *keyCounts = nullptr;
  int64_t queryStride = 0;
  /// Under GQA, each query head's dk and dv go by the ragged offsets of their sums, times this.
  std::map<int64_t, int64_t> groupSizes;
  std::map<int64_t, Tensor> tensors;
};

} // namespace

void interpret(const Descriptor &graph, const std::map<int64_t, void *> &addresses) {
  auto ops = graph.list<Descriptor *>(CUDNN_ATTR_OPERATIONGRAPH_OPS);
  Interpreter interpreter(ops, addresses);
  for (const Descriptor *op : ops)
    interpreter.run(*op);
}

} // namespace lfc::test::mock
