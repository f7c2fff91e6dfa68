#include "runtime/device/gpu/check/Image.h"

#include "runtime/device/host/Attention.h"
#include "runtime/device/host/Gemm.h"
#include "runtime/device/host/GroupedGemm.h"
#include "runtime/device/host/Machine.h"
#include "runtime/device/host/Matrix.h"
#include "runtime/device/host/ScaledGemm.h"

#include <numeric>

namespace lfc::runtime::gpu {
namespace {

const host::VectorRoutines &hostRoutines() {
  static const host::VectorRoutines *fastest = host::supportedRoutines().front();
  return *fastest;
}

host::Matrix rowAt(std::byte *start, const schema::ViewT &view) {
  return {start, 0, view.type == schema::ElementType::BF16};
}

std::unique_ptr<host::Command> prepareOnHost(const schema::Command &call,
                                             const host::Context &context) {
  if (const schema::Gemm *gemm = call.operation_as_Gemm())
    return gemm->scales() ? prepareScaledGemm(*gemm, context) : prepareGemm(*gemm, context);
  if (const schema::GroupedGemm *gemm = call.operation_as_GroupedGemm())
    return gemm->scales() ? prepareScaledGemm(*gemm, context) : prepareGroupedGemm(*gemm, context);
  if (const schema::Attention *attention = call.operation_as_Attention())
    return prepareAttention(*attention, context);
  return prepareAttentionGrad(*call.operation_as_AttentionGrad(), context);
}

} // namespace

int64_t elementCountOf(const schema::ViewT &view) {
  return std::accumulate(view.shape.begin(), view.shape.end(), int64_t{1}, std::multiplies());
}

int64_t elementBytesOf(const schema::ViewT &view) {
  return view.type == schema::ElementType::E4M3   ? 1
         : view.type == schema::ElementType::BF16 ? 2
                                                  : 4;
}

void forEachRow(const schema::ViewT &view, const std::function<void(uint64_t)> &take) {
  for (int64_t row = 0, rows = elementCountOf(view) / view.shape.back(); row < rows; ++row) {
    int64_t index = 0, rest = row;
    for (size_t axis = view.shape.size() - 1; axis-- > 0; rest /= view.shape[axis])
      index += rest % view.shape[axis] * view.strides[axis];
    take(view.offset + index * elementBytesOf(view));
  }
}

std::vector<float> readTensor(const Image &image, const schema::ViewT &view) {
  std::vector<float> values(elementCountOf(view));
  float *next = values.data();
  forEachRow(view, [&](uint64_t offset) {
    hostRoutines().copy(rowAt(const_cast<std::byte *>(&image[offset]), view),
                        host::matrixOf(next, 0), 1, view.shape.back());
    next += view.shape.back();
  });
  return values;
}

void writeTensor(Image &image, const schema::ViewT &view, std::vector<float> values) {
  float *next = values.data();
  forEachRow(view, [&](uint64_t offset) {
    hostRoutines().copy(host::matrixOf(next, 0), rowAt(&image[offset], view), 1, view.shape.back());
    next += view.shape.back();
  });
}

Image computeOnHost(const schema::TaskT &task, Image image) {
  flatbuffers::DetachedBuffer packed = packTask(task);
  for (const schema::Command *call :
       *flatbuffers::GetRoot<schema::Task>(packed.data())->commands()) {
    std::unique_ptr<host::Command> command =
        prepareOnHost(*call, {image.data(), hostRoutines(), 1});
    host::Workers workers(1, command->scratchFloats());
    command->run(workers);
  }
  return image;
}

flatbuffers::DetachedBuffer packTask(const schema::TaskT &task) {
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(schema::Task::Pack(builder, &task));
  return builder.Release();
}

} // namespace lfc::runtime::gpu
