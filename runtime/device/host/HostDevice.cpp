#include "runtime/device/host/HostDevice.h"

#include "runtime/device/host/Attention.h"
#include "runtime/device/host/Gemm.h"
#include "runtime/device/host/Machine.h"
#include "runtime/device/host/Module.h"
#include "runtime/device/host/Profile.h"
#include "runtime/support/Error.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <deque>

namespace lfc::runtime::host {
namespace {

class Launch final : public Command {
public:
  Launch(KernelFunction function, int64_t grid, const schema::Launch &launch,
         const Context &context)
      : function(function), grid(grid), chunks(std::min(grid, context.threads * chunksPerThread)) {
    for (uint64_t offset : *launch.arguments())
      arguments.push_back(context.arena + offset);
  }

  void run(Workers &workers) const override {
    workers.forEach(chunks, [&](int64_t chunk, float *) {
      function(arguments.data(), start(chunk), start(chunk + 1));
    });
  }

private:
  /// Enough that a fast thread can relieve a slow one.
  static constexpr int64_t chunksPerThread = 16;

  int64_t start(int64_t chunk) const {
    return grid / chunks * chunk + std::min(chunk, grid % chunks);
  }

  KernelFunction function;
  int64_t grid, chunks;
  std::vector<void *> arguments;
};

bool isProfiling() {
  const char *setting = std::getenv("LFC_PROFILE");
  std::string_view text = setting ? setting : "0";
  if (text != "0" && text != "1")
    throw InputError("LFC_PROFILE is '{}', but must be 0 or 1", text);
  return text == "1";
}

class HostDevice final : public Device {
public:
  HostDevice(const schema::Artifact &artifact, const VectorRoutines &routines, int threads)
      : arena(artifact.programs()->Get(0)->arena_bytes()), context{arena.data(), routines, threads},
        peak(artifact.target()->peak_flops()) {
    for (const schema::Module *module : *artifact.modules())
      modules.emplace_back(std::span(module->code()->data(), module->code()->size()));
    int64_t scratchFloats = 0;
    for (const schema::Task *task : *artifact.programs()->Get(0)->tasks()) {
      auto &commands = tasks.emplace_back();
      for (const schema::Command *command : *task->commands()) {
        commands.push_back(prepare(artifact, *command));
        scratchFloats = std::max(scratchFloats, commands.back()->scratchFloats());
      }
    }
    workers = std::make_unique<Workers>(threads, scratchFloats);
    if (isProfiling())
      profile.emplace(artifact);
  }

  ~HostDevice() override {
    if (profile)
      std::fputs(profile->report().c_str(), stderr);
  }

  void upload(uint64_t offset, std::span<const std::byte> bytes) override {
    std::ranges::copy(bytes, arena.data() + offset);
  }

  void download(uint64_t offset, std::span<std::byte> bytes) override {
    std::copy_n(arena.data() + offset, bytes.size(), bytes.begin());
  }

  void invoke(const schema::Invocation &invocation) override {
    uint32_t task = invocation.index();
    using Clock = std::chrono::steady_clock;
    for (size_t index = 0; index < tasks[task].size(); ++index) {
      Clock::time_point start = profile ? Clock::now() : Clock::time_point();
      tasks[task][index]->run(*workers);
      if (profile)
        profile->record(task, index, std::chrono::duration<double>(Clock::now() - start).count());
    }
  }

  uint64_t allocatedBytes() const override { return arena.size() + workers->scratchBytes(); }

  double peakFlops() const override {
    if (peak == 0)
      peak = measurePeakFlops(context.routines, *workers);
    return peak;
  }

  std::string name() const override {
    return fmt::format("{} CPU thread{} ({})", context.threads, context.threads == 1 ? "" : "s",
                       context.routines.name);
  }

private:
  std::unique_ptr<Command> prepare(const schema::Artifact &artifact,
                                   const schema::Command &command) const {
    if (const schema::Gemm *gemm = command.operation_as_Gemm())
      return prepareGemm(*gemm, context);
    if (const schema::Attention *attention = command.operation_as_Attention())
      return prepareAttention(*attention, context);
    if (const schema::AttentionGrad *gradient = command.operation_as_AttentionGrad())
      return prepareAttentionGrad(*gradient, context);
    const schema::Launch &launch = *command.operation_as_Launch();
    const schema::Kernel &kernel = *artifact.kernels()->Get(launch.kernel());
    return std::make_unique<Launch>(modules[kernel.module_()].kernel(kernel.name()->c_str()),
                                    kernel.grid(), launch, context);
  }

  Arena arena;
  Context context;
  mutable double peak;
  std::deque<Module> modules;
  std::vector<std::vector<std::unique_ptr<Command>>> tasks;
  std::unique_ptr<Workers> workers;
  std::optional<Profile> profile;
};

} // namespace

std::unique_ptr<Device> openHostDevice(const schema::Artifact &artifact) {
  return openHostDevice(artifact, *supportedRoutines().front(), threadCount());
}

std::unique_ptr<Device> openHostDevice(const schema::Artifact &artifact,
                                       const VectorRoutines &routines, int threads) {
  checkProcessor(*artifact.target());
  return std::make_unique<HostDevice>(artifact, routines, threads);
}

} // namespace lfc::runtime::host
