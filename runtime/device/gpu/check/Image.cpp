#include "runtime/device/gpu/check/Image.h"

#include "runtime/device/host/Command.h"
#include "runtime/device/host/Machine.h"
#include "runtime/device/host/Matrix.h"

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

} // namespace

int64_t elementCountOf(const schema::ViewT &view) {
  return std::accumulate(view.shape.begin(), view.shape.end(), int64_t{1}, std::multiplies());
}

uint64_t endOf(const schema::ViewT &view) {
  int64_t last = 0;
  for (size_t axis = 0; axis < view.shape.size(); ++axis)
    last += (view.shape[axis] - 1) * view.strides[axis];
  return view.offset + (last + 1) * elementBytes(view.type);
}

schema::ViewT withAxesMerged(const schema::ViewT &view) {
  schema::ViewT merged{{}, view.offset, view.type, {1}, {1}};
  for (size_t axis = view.shape.size(); axis-- > 0;) {
    if (view.shape[axis] == 1 || view.strides[axis] == merged.shape[0] * merged.strides[0]) {
      merged.shape[0] *= view.shape[axis];
      continue;
    }
    merged.shape.insert(merged.shape.begin(), view.shape[axis]);
    merged.strides.insert(merged.strides.begin(), view.strides[axis]);
  }
  return merged;
}

void forEachRow(const schema::ViewT &view, const std::function<void(uint64_t)> &take) {
  for (int64_t row = 0, rows = elementCountOf(view) / view.shape.back(); row < rows; ++row) {
    int64_t index = 0, rest = row;
    for (size_t axis = view.shape.size() - 1; axis-- > 0; rest /= view.shape[axis])
      index += rest % view.shape[axis] * view.strides[axis];
    take(view.offset + index * elementBytes(view.type));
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
  flatbuffers::DetachedBuffer packed = packTable(task);
  for (const schema::Command *call :
       *flatbuffers::GetRoot<schema::Task>(packed.data())->commands()) {
    std::unique_ptr<host::Command> command =
        host::prepareLibraryCall(*call, {image.data(), hostRoutines(), 1});
    host::Workers workers(1, command->scratchFloats());
    command->run(workers);
  }
  return image;
}

} // namespace lfc::runtime::gpu
