// Runs the first and last block of each tensor-core kernel of an artifact in the interpreter, at
// the model's real shapes and on the data of its trial. It prints `kernel line opcode executed
// bank-conflicts` for each instruction that ran, and each fault as an error.
//
//     sample-kernels ARTIFACT PTX

#include "runtime/artifact/ArtifactFile.h"
#include "runtime/device/gpu/check/TrialData.h"
#include "runtime/support/File.h"
#include "test/ptx/Interpreter.h"

#include <cstring>
#include <sys/mman.h>

using namespace lfc;

namespace {

/// Only the pages that are touched take memory. Workspaces hold zeros, since the blocks that would
/// have written them mostly do not run.
class TrialArena {
public:
  TrialArena(const schema::Trial &trial, uint64_t bytes)
      : size(bytes), memory(mmap(nullptr, size, PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (memory == MAP_FAILED)
      throw ptx::Fault("cannot map an arena of {} bytes", size);
    for (const auto &[offset, length, pattern] : runtime::gpu::TrialData(trial).fills)
      for (uint64_t done = 0; done < length; done += pattern.size())
        std::memcpy(at(offset + done), pattern.data(), std::min(pattern.size(), length - done));
  }
  TrialArena(const TrialArena &) = delete;
  ~TrialArena() { munmap(memory, size); }

  std::byte *at(uint64_t offset) const { return static_cast<std::byte *>(memory) + offset; }

private:
  uint64_t size;
  void *memory;
};

void sample(const ptx::Module &module, const schema::Kernel &kernel, const schema::Launch &call,
            const TrialArena &arena) {
  ptx::Launch launch{.blocks = static_cast<int64_t>(kernel.grid()),
                     .threads = kernel.block(),
                     .dynamicSharedBytes = kernel.shared_bytes(),
                     .order = ptx::Order::Late,
                     .mostBlocksRun = 2};
  for (uint32_t i = 0; i < call.arguments()->size(); ++i) {
    std::byte *argument = arena.at(call.arguments()->Get(i));
    launch.arguments.push_back(argument);
    launch.buffers.emplace_back(argument, kernel.argument_bytes()->Get(i));
  }
  std::unique_ptr<schema::KernelT> unpacked(kernel.UnPack());
  for (const auto &map : unpacked->tensor_maps)
    launch.addTensorMap(launch.arguments[map->argument], map->element_bytes, map->sizes,
                        map->strides, map->box, map->swizzle);

  std::string name = kernel.name()->str();
  for (const ptx::InstructionCount &count : module.launch(name, launch).instructions)
    if (count.executed)
      fmt::print("{} {} {} {} {}\n", name, count.line, count.opcode, count.executed,
                 count.bankConflicts);
}

/// Returns how many launches failed.
int sampleAll(const schema::Artifact &artifact, const ptx::Module &module) {
  int faults = 0;
  for (const schema::Program *program : *artifact.programs())
    for (const schema::Task *task : *program->tasks())
      for (const schema::Command *command : *task->commands()) {
        const schema::Replacement *replacement = command->replacement();
        if (!replacement || !replacement->trial())
          continue;
        TrialArena arena(*replacement->trial(), program->arena_bytes());
        for (const schema::Launches *choice : *replacement->choices())
          for (const schema::Launch *call : *choice->launches()) {
            try {
              sample(module, *artifact.kernels()->Get(call->kernel()), *call, arena);
            } catch (const ptx::Fault &fault) {
              std::fprintf(stderr, "%s\n", fault.what());
              ++faults;
            }
          }
      }
  return faults;
}

} // namespace

int main(int count, char **words) {
  try {
    if (count != 3)
      throw ptx::Fault("usage: sample-kernels ARTIFACT PTX");
    auto artifact = runtime::ArtifactFile::load(words[1]);
    return sampleAll(*artifact, ptx::Module(readFile(words[2]))) == 0 ? 0 : 1;
  } catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
