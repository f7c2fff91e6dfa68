#include "runtime/device/cuda/CudaDevice.h"

#include "runtime/device/Slots.h"
#include "runtime/device/cuda/Channels.h"
#include "runtime/device/cuda/Cublas.h"
#include "runtime/device/cuda/Cudnn.h"
#include "runtime/support/Error.h"

#include <algorithm>
#include <exception>
#include <limits>
#include <utility>

namespace lfc::runtime::cuda {
namespace {

/// An allowance for the driver's context, the libraries' code and the graphs.
constexpr uint64_t reservedBytes = 1 << 30;

class CudaDevice final : public Device {
public:
  /// Planning may allocate and synchronise, so all of it comes before any capture.
  CudaDevice(const schema::Artifact &artifact, Job &job, Card usedCard)
      : artifact(artifact), program(MeshPoint(artifact, job.rank()).program()), variants(program),
        card(std::move(usedCard)), gpu(card, program.arena_bytes()), channels(artifact, job, gpu) {
    for (const schema::Module *module : *artifact.modules())
      modules.push_back(load(*module));
    for (const schema::Task *task : variants.all()) {
      std::vector<Enqueue> &commands = uncaptured.emplace_back();
      for (const schema::Command *command : *task->commands())
        commands.push_back(prepare(*command, commands.size()));
    }
  }

  ~CudaDevice() override {
    // After an error, the stream may be waiting for a rank that will never answer.
    if (std::uncaught_exceptions() == 0 || rankCount(artifact) == 1)
      driver.cuStreamSynchronize(gpu.stream());
  }

  void connect() { channels.connect(); }

  void capture() {
    for (const std::vector<Enqueue> &commands : std::exchange(uncaptured, {}))
      graphs.push_back(gpu.capture(commands));
  }

  void upload(uint64_t offset, std::span<const std::byte> bytes) override {
    gpu.upload(offset, bytes);
  }
  void download(uint64_t offset, std::span<std::byte> bytes) override {
    gpu.download(offset, bytes);
  }
  void invoke(const schema::Invocation &invocation) override {
    switch (invocation.action()) {
    case schema::Action::Run:
      return driver.check(
          driver.cuGraphLaunch(graphs[variants.indexFor(invocation)].get(), gpu.stream()),
          "start a task");
    case schema::Action::Start:
      return channels.startTransfer(invocation.index(), invocation.micro_batch());
    case schema::Action::Wait:
      return channels.waitForTransfer(invocation.index(), invocation.micro_batch());
    }
  }

  uint64_t allocatedBytes() const override { return program.arena_bytes(); }
  double peakFlops() const override { return artifact.target()->peak_flops(); }
  std::string name() const override { return card.name; }

private:
  Owned<CUmodule> load(const schema::Module &module) const {
    // The driver reads the ELF headers in place, and the artifact does not align them.
    std::vector<uint8_t> image(module.code()->begin(), module.code()->end());
    CUmodule loaded = nullptr;
    if (CUresult result = driver.cuModuleLoadData(&loaded, image.data()))
      throw InputError("the driver cannot load the artifact's kernels: {}; update it to match the "
                       "CUDA toolkit that compiled them, or compile them again on this machine",
                       driver.describe(result));
    return {loaded, driver.cuModuleUnload};
  }

  /// A library is opened only if a command needs it.
  Enqueue prepare(const schema::Command &command, uint32_t position) {
    if (const schema::Collective *collective = command.operation_as_Collective())
      return channels.prepareStart(*collective, position);
    if (const schema::Wait *wait = command.operation_as_Wait())
      return channels.prepareWait(wait->command());
    if (const schema::Launch *launch = command.operation_as_Launch())
      return prepareLaunch(*launch);
    if (const schema::Gemm *gemm = command.operation_as_Gemm()) {
      if (!cublas)
        cublas = openCublas(gpu);
      return cublas->prepare(*gemm);
    }
    if (command.operation_as_GroupedGemm())
      throw InputError("the artifact has a grouped product as a library call, which only the CPU "
                       "runs; compile it again");
    if (!cudnn)
      cudnn = openCudnn(gpu, artifact.deterministic());
    if (const schema::Attention *attention = command.operation_as_Attention())
      return cudnn->prepare(*attention);
    return cudnn->prepare(*command.operation_as_AttentionGrad());
  }

  Enqueue prepareLaunch(const schema::Launch &launch) const {
    const schema::Kernel &kernel = *artifact.kernels()->Get(launch.kernel());
    const char *name = kernel.name()->c_str();
    CUfunction function = nullptr;
    if (CUresult result =
            driver.cuModuleGetFunction(&function, modules[kernel.module_()].get(), name))
      throw InputError("cannot find the artifact's kernel '{}': {}; compile it again", name,
                       driver.describe(result));
    if (constexpr uint64_t most = std::numeric_limits<int32_t>::max(); kernel.grid() > most)
      throw InputError("the kernel '{}' has {} blocks, and CUDA allows {}; lower micro_batch_size",
                       name, kernel.grid(), most);
    return [this, &launch, &kernel, function] {
      std::vector<void *> addresses, parameters;
      for (uint64_t offset : *launch.arguments())
        addresses.push_back(gpu.at(offset));
      for (void *&address : addresses)
        parameters.push_back(static_cast<void *>(&address));
      driver.check(driver.cuLaunchKernel(function, kernel.grid(), 1, 1, kernel.block(), 1, 1, 0,
                                         gpu.stream(), parameters.data(), nullptr),
                   "launch " + kernel.name()->str());
    };
  }

  const schema::Artifact &artifact;
  const schema::Program &program;
  TaskVariants variants;
  const Driver &driver = Driver::get();
  Card card;
  Gpu gpu;
  std::vector<Owned<CUmodule>> modules;
  std::unique_ptr<Cublas> cublas;
  std::unique_ptr<Cudnn> cudnn;
  /// Goes before the rest, since freeing that waits for kernels which only this can stop.
  Channels channels;
  /// Both have an entry for each variant.
  std::vector<std::vector<Enqueue>> uncaptured;
  std::vector<Owned<CUgraphExec>> graphs;
};

} // namespace

std::unique_ptr<Device> openCudaDevice(const schema::Artifact &artifact, Job &job) {
  std::unique_ptr<CudaDevice> device;
  together(job, [&] {
    Card card = Card::ofThisRank();
    std::string_view architecture = artifact.target()->architecture()->string_view();
    if (!card.runs(architecture))
      throw InputError("the artifact is for {}, but the {} is {}; compile it with target=cuda:{}",
                       architecture, card.name, card.chip(), card.chip());
    device = std::make_unique<CudaDevice>(artifact, job, card);
  });
  device->connect();
  together(job, [&] { device->capture(); });
  return device;
}

std::optional<DetectedGpu> detectCudaGpu() {
  try {
    // Without a word, a broken driver would send the run to the CPU.
    const Driver &driver = Driver::get();
    if (CUresult result = driver.cuInit(0); result != CUDA_SUCCESS &&
                                            result != CUDA_ERROR_NO_DEVICE &&
                                            result != CUDA_ERROR_STUB_LIBRARY)
      fmt::print(stderr, "warning: no GPU is used, as NVIDIA's driver does not start: {}\n",
                 driver.describe(result));
    Card card = Card::at(0);
    // The free memory changes from moment to moment, and the compile cache is keyed by this.
    return DetectedGpu{"cuda:" + card.chip(),
                       card.totalBytes - std::min<uint64_t>(card.totalBytes, reservedBytes)};
  } catch (const InputError &) {
    return std::nullopt;
  }
}

} // namespace lfc::runtime::cuda
