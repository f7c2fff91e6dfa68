#include "runtime/device/cuda/Gpu.h"

#include "runtime/support/Error.h"

#include <algorithm>
#include <array>
#include <bit>

namespace lfc::runtime::cuda {
namespace {

constexpr size_t slotCount = 32, slotBytes = 1 << 20;
constexpr uint64_t workspaceAlignment = 256;

CUdeviceptr addressOf(void *pointer) { return std::bit_cast<CUdeviceptr>(pointer); }

} // namespace

Card Card::first() {
  const Driver &driver = Driver::get();
  Card card;
  CUresult result = driver.cuInit(0);
  if (result == CUDA_SUCCESS)
    result = driver.cuDeviceGet(&card.device, 0);
  if (result != CUDA_SUCCESS)
    throw InputError("CUDA finds no usable GPU: {}; check nvidia-smi and CUDA_VISIBLE_DEVICES, or "
                     "compile with target=cpu",
                     driver.describe(result));
  std::array<char, 256> name = {};
  for (CUresult query :
       {driver.cuDeviceGetName(name.data(), name.size() - 1, card.device),
        driver.cuDeviceTotalMem(&card.totalBytes, card.device),
        driver.cuDeviceGetAttribute(&card.major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                                    card.device),
        driver.cuDeviceGetAttribute(&card.minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                                    card.device)})
    driver.check(query, "describe the GPU");
  card.name = name.data();
  return card;
}

bool Card::runs(std::string_view architecture) const {
  // A cubin serves later chips of its generation, unless it ends in `a`.
  for (int older = 0; older <= minor; ++older)
    if (architecture == fmt::format("sm_{}{}", major, older))
      return true;
  return architecture == chip() + "a";
}

Gpu::Gpu(const Card &card, uint64_t arenaBytes) {
  // The primary context is the one that cuBLASLt and cuDNN use too.
  CUcontext primary = nullptr;
  if (CUresult result = driver.cuDevicePrimaryCtxRetain(&primary, card.device))
    throw InputError("cannot use the {}: {}; see whether nvidia-smi shows it busy", card.name,
                     driver.describe(result));
  context = {primary, [device = card.device,
                       release = driver.cuDevicePrimaryCtxRelease](CUcontext) { release(device); }};
  driver.check(driver.cuCtxSetCurrent(primary), "enter the GPU's context");

  CUstream created = nullptr;
  driver.check(driver.cuStreamCreate(&created, CU_STREAM_NON_BLOCKING), "create a stream");
  ownedStream = {created, driver.cuStreamDestroy};

  allocateArena(card, arenaBytes);

  void *pinned = nullptr;
  driver.check(driver.cuMemAllocHost(&pinned, slotCount * slotBytes), "pin host memory");
  staging = {pinned, driver.cuMemFreeHost};
  for (size_t slot = 0; slot < slotCount; ++slot) {
    CUevent event = nullptr;
    driver.check(driver.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "create an event");
    slotEvents.emplace_back(event, driver.cuEventDestroy);
  }
}

void Gpu::allocateArena(const Card &card, uint64_t bytes) {
  CUdeviceptr base = 0;
  CUresult result = driver.cuMemAlloc(&base, std::max<uint64_t>(bytes, 1));
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    constexpr double gibibyte = 1 << 30;
    size_t free = 0, total = 0;
    driver.check(driver.cuMemGetInfo(&free, &total), "measure free memory");
    throw InputError("the artifact needs {:.2f} GiB, but the {} has {:.2f} of {:.2f} GiB free; end "
                     "other programs on it, or compile with a lower memory_limit or "
                     "micro_batch_size",
                     bytes / gibibyte, card.name, free / gibibyte, total / gibibyte);
  }
  driver.check(result, "allocate the arena");
  arena = {std::bit_cast<void *>(base),
           [free = driver.cuMemFree](void *memory) { free(addressOf(memory)); }};
  driver.check(driver.cuMemsetD8Async(base, 0, bytes, stream()), "clear the arena");
}

Gpu::Workspace Gpu::workspace(const schema::Range *range) const {
  if (!range)
    return {};
  uint64_t skipped = std::min(range->bytes(), -range->offset() % workspaceAlignment);
  return {at(range->offset() + skipped), range->bytes() - skipped};
}

void Gpu::upload(uint64_t offset, std::span<const std::byte> bytes) {
  for (size_t done = 0; done < bytes.size(); done += slotBytes) {
    std::span piece = bytes.subspan(done, std::min(slotBytes, bytes.size() - done));
    std::byte *slot = static_cast<std::byte *>(staging.get()) + nextSlot * slotBytes;
    CUevent copied = slotEvents[nextSlot].get();
    nextSlot = (nextSlot + 1) % slotCount;
    driver.check(driver.cuEventSynchronize(copied), "finish earlier work");
    std::ranges::copy(piece, slot);
    driver.check(
        driver.cuMemcpyHtoDAsync(addressOf(at(offset + done)), slot, piece.size(), stream()),
        "copy to the GPU");
    driver.check(driver.cuEventRecord(copied, stream()), "record an event");
  }
}

void Gpu::download(uint64_t offset, std::span<std::byte> bytes) const {
  driver.check(
      driver.cuMemcpyDtoHAsync(bytes.data(), addressOf(at(offset)), bytes.size(), stream()),
      "copy from the GPU");
  driver.check(driver.cuStreamSynchronize(stream()), "finish earlier work");
}

Owned<CUgraphExec> Gpu::capture(std::span<const Enqueue> commands) const {
  // Relaxed, because a library may load its kernels on their first use.
  driver.check(driver.cuStreamBeginCapture(stream(), CU_STREAM_CAPTURE_MODE_RELAXED),
               "start to capture a task");
  CUgraph captured = nullptr;
  try {
    for (const Enqueue &enqueue : commands)
      enqueue();
  } catch (...) {
    if (driver.cuStreamEndCapture(stream(), &captured) == CUDA_SUCCESS)
      driver.cuGraphDestroy(captured);
    throw;
  }
  driver.check(driver.cuStreamEndCapture(stream(), &captured), "capture a task");
  Owned<CUgraph> graph(captured, driver.cuGraphDestroy);

  CUgraphExec instance = nullptr;
  driver.check(driver.cuGraphInstantiateWithFlags(&instance, captured, 0), "instantiate a graph");
  Owned<CUgraphExec> executable(instance, driver.cuGraphExecDestroy);
  driver.check(driver.cuGraphUpload(instance, stream()), "upload a graph");
  return executable;
}

} // namespace lfc::runtime::cuda
