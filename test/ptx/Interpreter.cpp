#include "test/ptx/Interpreter.h"

#include "test/ptx/Parser.h"
#include "test/ptx/Scheduler.h"

#include <algorithm>
#include <cstring>

namespace lfc::ptx {
namespace {

std::vector<std::byte> packParameters(const Kernel &kernel, const Launch &launch) {
  std::vector<std::byte> bytes(kernel.parameterBytes);
  for (size_t i = 0; i < kernel.parameters.size(); ++i) {
    const Parameter &parameter = kernel.parameters[i];
    const void *value =
        parameter.isArray ? launch.arguments[i] : static_cast<const void *>(&launch.arguments[i]);
    std::memcpy(&bytes[parameter.offset], value, parameter.size);
  }
  return bytes;
}

} // namespace

Module::Module(std::string_view text) : program(std::make_unique<Program>(parseProgram(text))) {}

Module::~Module() = default;

Counts Module::launch(const std::string &name, const Launch &launch) const {
  auto found = program->kernels.find(name);
  if (found == program->kernels.end())
    throw Fault("there is no kernel {}", name);
  const Kernel &kernel = found->second;
  if (launch.arguments.size() != kernel.parameters.size())
    throw Fault("{} takes {} arguments, not {}", name, kernel.parameters.size(),
                launch.arguments.size());
  if (launch.threads < kernel.fewestThreads || launch.threads > kernel.mostThreads)
    throw Fault("{} takes {} to {} threads, not {}", name, kernel.fewestThreads, kernel.mostThreads,
                launch.threads);

  Grid grid{kernel, launch, packParameters(kernel, launch), launch.buffers};
  for (std::vector<std::byte> &variable : program->variables)
    grid.buffers.emplace_back(variable);
  for (const Instruction &instruction : kernel.code)
    grid.counts.instructions.push_back({instruction.line, instruction.opcode});
  for (int64_t i = 0, count = std::min(launch.blocks, launch.mostBlocksRun); i < count; ++i) {
    int64_t index = i * (launch.blocks - 1) / std::max<int64_t>(count - 1, 1);
    try {
      Block block(grid, index);
      runBlock(block);
    } catch (const Fault &fault) {
      throw Fault("{}, block {}: {}", name, index, fault.what());
    }
  }
  return std::move(grid.counts);
}

} // namespace lfc::ptx
