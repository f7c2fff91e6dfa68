#include "codegen/targets/Target.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/TargetParser/Triple.h"

namespace lfc::codegen {

uint64_t GpuDescription::memoryOfCommunicators(std::span<const int64_t> peers) const {
  // A host is taken to have eight GPUs. Peers on other hosts share their buffers.
  constexpr int64_t mostOnHost = 7;
  uint64_t bytes = 0;
  for (int64_t count : peers)
    bytes += communicatorBytes + std::min(count, mostOnHost) * peerBytes;
  return bytes;
}

std::vector<HostDescription> hostLevels() {
  std::string x86 = "x86_64-unknown-linux-gnu";
  std::vector<std::string> v3 = {"avx2", "fma", "bmi", "bmi2"}, v4 = v3;
  v4.insert(v4.end(), {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"});
  return {{"x86_64", x86, "x86-64-v4", v4, 64},
          {"x86_64", x86, "x86-64-v3", v3, 32},
          {"x86_64", x86, "x86-64-v2", {"sse4.2"}, 16},
          {"aarch64", "aarch64-unknown-linux-gnu", "generic", {}, 16}};
}

std::optional<HostDescription> detectHost() {
  llvm::StringMap<bool> features = llvm::sys::getHostCPUFeatures();
  std::string architecture = llvm::Triple(llvm::sys::getProcessTriple()).getArchName().str();
  for (HostDescription &level : hostLevels())
    if (level.architecture == architecture &&
        llvm::all_of(level.features,
                     [&](llvm::StringRef feature) { return features.lookup(feature); }))
      return level;
  return std::nullopt;
}

} // namespace lfc::codegen
