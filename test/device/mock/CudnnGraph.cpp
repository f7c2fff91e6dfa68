#include "test/device/mock/CudnnGraph.h"

#include "test/device/Bf16.h"
#include "test/device/Philox.h"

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

struct Tensor {
  explicit Tensor(const Descriptor &descriptor)
      : shape(listOf(descriptor, CUDNN_ATTR_TENSOR_DIMENSIONS)),
        values(shape[0] * shape[1] * shape[2] * shape[3]) {}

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
  explicit Interpreter(const std::map<int64_t, void *> &addresses) : addresses(addresses) {}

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

  /// Calls `body(index, position in memory, type)` for each element.
  template <typename Body>
  static void forEachStored(const Descriptor &tensor, const Body &body) {
    Index strides = listOf(tensor, CUDNN_ATTR_TENSOR_STRIDES);
    auto type = tensor.get<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE);
    forEachIndex(listOf(tensor, CUDNN_ATTR_TENSOR_DIMENSIONS), [&](Index i) {
      body(i, i[0] * strides[0] + i[1] * strides[1] + i[2] * strides[2] + i[3] * strides[3], type);
    });
  }

  Tensor &read(const Descriptor &op, cudnnBackendAttributeName_t name) {
    const Descriptor &descriptor = op.child(name);
    auto [entry, isNew] = tensors.try_emplace(uidOf(descriptor), descriptor);
    Tensor &tensor = entry->second;
    if (isNew)
      forEachStored(descriptor, [&, data = addresses.at(entry->first)](
                                    Index index, int64_t position, cudnnDataType_t type) {
        tensor.at(index) = type == CUDNN_DATA_INT32
                               ? static_cast<float>(static_cast<int32_t *>(data)[position])
                               : readElement(data, position, type == CUDNN_DATA_BFLOAT16);
      });
    return tensor;
  }

  /// `element(index, shape)` gives each of the result's values.
  template <typename Element>
  void write(const Descriptor &op, cudnnBackendAttributeName_t name, const Element &element) {
    const Descriptor &descriptor = op.child(name);
    Tensor &tensor = tensors.try_emplace(uidOf(descriptor), descriptor).first->second;
    auto address = addresses.find(uidOf(descriptor));
    forEachStored(descriptor, [&](Index index, int64_t position, cudnnDataType_t type) {
      tensor.at(index) = element(index, tensor.shape);
      if (address != addresses.end())
        writeElement(address->second, position, type == CUDNN_DATA_BFLOAT16, tensor.at(index));
    });
  }

  void multiply(const Descriptor &op) {
    Tensor &a = read(op, CUDNN_ATTR_OPERATION_MATMUL_ADESC);
    Tensor &b = read(op, CUDNN_ATTR_OPERATION_MATMUL_BDESC);
    write(op, CUDNN_ATTR_OPERATION_MATMUL_CDESC, [&](Index i, Index shape) {
      double sum = 0;
      for (int64_t k = 0; k < a.shape[3]; ++k)
        sum += a.at({i[0], i[1], i[2], k}) *
               b.at({i[0], i[1], k, i[3]}, {shape[0], shape[1], a.shape[3], shape[3]});
      return sum;
    });
  }

  void map(const Descriptor &op) {
    const Descriptor &settings = op.child(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
    auto mode = settings.get<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE);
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
  std::map<int64_t, Tensor> tensors;
};

} // namespace

void interpret(const Descriptor &graph, const std::map<int64_t, void *> &addresses) {
  Interpreter interpreter(addresses);
  for (const Descriptor *op : graph.list<Descriptor *>(CUDNN_ATTR_OPERATIONGRAPH_OPS))
    interpreter.run(*op);
}

} // namespace lfc::test::mock
